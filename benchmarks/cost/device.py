"""What a job's real programs cost its first device, from compiling them for one that is absent.

It plans with the code that a publisher and a subscriber use, and takes a step whose changes fit
their first batches.
"""

import collections
import dataclasses

import jax
import numpy as np

from benchmarks.cost import absent, hlo
from benchmarks.cost.absent import array
from jdelta.backends.device import pallas, patch, scan
from jdelta.backends.device.buffers import DeviceBuffers
from jdelta.backends.device.scanner import DeviceScanner
from jdelta.format.tensor import Tensor
from jdelta.layout import plan, shards, slots, trees
from jdelta.layout.chunking import Chunking
from jdelta.layout.exporter import Exporter
from jdelta.layout.processes import Processes
from jdelta.models import spec


@dataclasses.dataclass
class Counts:
    """Of one pause, on one device."""

    launches: int = 0
    programs: int = 0  # That are compiled.
    kernels: int = 0
    collectives: int = 0
    xla_bytes: float = 0  # Moved by XLA's own kernels.
    pallas_bytes: float = 0
    scattered_bytes: float = 0  # More, since memory moves a whole sector for a single word.
    pallas_words: int = 0
    # Those bytes and words, by the size of a word. Each size has machine code of its own.
    by_word_size: dict = dataclasses.field(default_factory=dict)
    scratch: int = 0  # At its peak, apart from `staged`.
    staged: int = 0  # The changes that wait on the device.
    held: int = 0  # The baseline, or the weights.

    def add(self, compiled, times=1):
        """Counts `times` launches of a program, apart from its Pallas kernels' bytes."""
        kernels = hlo.kernels(compiled)
        self.launches += times
        self.programs += 1
        self.kernels += times * len(kernels)
        self.collectives += times * hlo.collectives(compiled)
        self.xla_bytes += times * sum(k.bytes for k in kernels if not k.is_pallas)
        self.scattered_bytes += times * sum(k.scattered for k in kernels)
        return [kernel for kernel in kernels if kernel.is_pallas]

    def add_pallas(self, nbytes, words, word):
        """Counts the bytes that Pallas kernels move, and their words of dtype `word`."""
        self.pallas_bytes += nbytes
        self.pallas_words += words
        before = self.by_word_size.get(word.itemsize, (0, 0))
        self.by_word_size[word.itemsize] = (before[0] + nbytes, before[1] + words)


def publish(job, device, quantize=None):
    params = trees.flatten(job.master)
    exporter = Exporter(params, job.to_stream, np.dtype("bfloat16"), "xla", quantize)
    chunking = Chunking(exporter.tensors, Processes())
    counts = Counts()
    ours = [batch for batch in exporter.batches if device in batch.outputs[0].sharding.device_set]
    stored = collections.Counter(program for batch in ours for program in batch.programs)
    for compiled, times in stored.items():
        counts.add(compiled, times)
    launches = collections.Counter()
    for batch in ours:
        inputs = [shards.placed(name, params.leaves[name]) for name in batch.inputs]
        if batch.inline and batch.programs:  # The scan also takes the scales that those have found.
            scales = batch.outputs[len(batch.outputs) // 2 :]
            inputs += [x._replace(tensor=x.tensor._replace(dtype="int32")) for x in scales]
        groups = [g for g in batch.groups(chunking) if g.device == device]
        for copies in DeviceScanner(groups, pallas.COMPILED).copies.values():
            for copy in copies:
                arguments = _scan_arguments(copy.slab, inputs if batch.inline else batch.outputs)
                launches[copy.program, arguments] += 1
    results = temporary = 0
    for (program, arguments), times in launches.items():
        old, table, inputs, starts = arguments
        compiled = absent.build(device, program, old, table, list(inputs), starts)
        for kernel in counts.add(compiled, times):  # One, unless the slab's rows are too short.
            counts.add_pallas(times * kernel.bytes, times * old.size, old.dtype)
        listed = scan.batch_bytes(old.size, old.dtype)
        counts.staged += times * listed
        counts.held += times * (_nbytes(old) + _nbytes(table))
        memory = compiled.memory_analysis()
        results = max(results, memory.output_size_in_bytes - listed)
        temporary = max(temporary, memory.temp_size_in_bytes)
    # A count is read one launch late, so two scans' results and inputs are alive at once.
    counts.scratch = 2 * results + temporary + 2 * max(map(absent.memory, stored), default=0)
    return counts


def sync(job, device):
    """A prefetched one."""
    tensors = [Tensor(n, "bfloat16", shape) for n, shape in spec.hf_shapes(job.config).items()]
    like = {name: shards.placed(name, x) for name, x in trees.flatten(job.like).leaves.items()}
    made = plan.make(sorted(tensors), job.from_stream, like)
    assert made.affine_share == 1
    cut = slots.cut(made.affine, tensors, Processes())
    ours = {slot: shard for slot, (_, shard) in enumerate(cut.slots) if shard.device == device}
    segments = [(held.slot, found) for held, found in cut.placement.segments if held.slot in ours]
    counts = Counts(launches=1, programs=1, kernels=1)  # That joins the sums.
    alike = {}
    for bundle in DeviceBuffers(ours, segments, pallas.COMPILED).bundles:
        alike.setdefault((bundle.shard, bundle.windows, len(bundle.slots)), []).append(bundle)
    for bundle, *others in alike.values():
        times = 1 + len(others)
        tensor = bundle.shard.tensor
        arrays = [array(*tensor.shape, dtype=tensor.dtype)] * len(bundle.slots)
        places = array(len(arrays), patch.capacity(bundle.size), dtype=bundle.place_dtype)
        masks = array(*places.shape, dtype=tensor.word)
        program, x64 = patch.patch_program(bundle.shard), bundle.place_dtype == np.int64
        patching = absent.build(device, program, arrays, places, masks, x64=x64)
        program = patch.digest_program(pallas.COMPILED, None, bundle.windows)
        summing = absent.build(device, program, arrays, bundle.tables)
        counts.add(patching, times)
        kernels = counts.add(summing, times)
        # A kernel's operand is its whole shard, of which it reads only its windows.
        tiled = [
            len(tables.corners) * int(np.prod(window.shape))
            for window, tables in zip(bundle.windows, bundle.tables[0], strict=True)
            if window.row_axis(tensor.word.itemsize) is not None
        ]
        assert len(kernels) == len(tiled) * len(arrays)
        words = times * len(arrays) * sum(tiled)
        counts.add_pallas(words * tensor.word.itemsize, words, tensor.word)
        counts.staged += times * (_nbytes(places) + _nbytes(masks))
        counts.held += times * sum(map(_nbytes, arrays))
        counts.scratch = max(counts.scratch, absent.memory(patching), absent.memory(summing))
    return counts


def _scan_arguments(slab, leaves):
    """As `SlabCopy.advance` passes them."""
    leaves = leaves if slab.inputs is None else [leaves[index] for index in slab.inputs]
    inputs = [leaf.shard(next(iter(leaf.boxes))) for leaf in leaves]
    inline = slab.group.inline
    return (
        array(slab.size, dtype=slab.word),
        array(*slab.table.shape),
        tuple(array(*tensor.shape, dtype=tensor.dtype) for tensor in inputs),
        array(*inline.starts.shape, dtype="int32") if inline else None,
    )


def _nbytes(x):
    return x.size * jax.numpy.dtype(x.dtype).itemsize
