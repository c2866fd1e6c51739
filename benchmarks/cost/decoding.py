"""What the sampler's real programs cost, from compiling them for H100s that are absent."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np

from benchmarks import job
from benchmarks.cost import absent, hlo
from benchmarks.cost.absent import array
from jdelta.drafter import eagle
from jdelta.engine.decode import STEPS, decode, prefill
from jdelta.engine.forward import ProgramSpec, Weights
from jdelta.engine.inputs import decode_inputs, empty_slots, prefill_inputs, table_width
from jdelta.engine.kv_cache import CacheSpec
from jdelta.engine.platform import ACCELERATOR
from jdelta.engine.scheduler import Slot
from jdelta.models import lora, quantized, sampling, sharding
from jdelta.models.attention import PagedAttention
from jdelta.models.matmul import Matmuls
from jdelta.pallas import paged_attention
from jdelta.pallas.paged_reference import PagedMask

POOL_BYTES = 40e9
TOP_P_ROUNDS = 3  # The most that 256 rows have been seen to need at p = 0.95.


@dataclasses.dataclass
class Step:
    """The counts of one step on one device. A launch's own work is spread over its steps."""

    scratch: int
    pool_copies: int
    collectives: int
    kernels: float
    bytes: float  # All but the pages that attention reads.


class Model:
    """A policy on `tp` absent H100s, with a pool and, if `design` makes one, a drafter."""

    def __init__(self, config, design=None, tp=1, pages=None, adapter=None, states=0, is_fp8=False):
        self.config = config
        self._devices = absent.gpus(90, tp)
        mesh = jax.sharding.Mesh(np.reshape(self._devices, (1, tp)), ("fsdp", "tp"))
        self._everywhere = sharding.replicated_on(mesh)
        drafter = self._abstract_drafter(design) if design else None
        self.cache_spec = CacheSpec(
            config, design and design.layer_config, mesh, np.dtype("bfloat16")
        )
        self.pages = pages or int(POOL_BYTES) // self.cache_spec.page_bytes
        self.states = states
        attention, matmuls = PagedAttention(mesh, has_kernel=True), Matmuls(mesh, has_kernels=True)
        self._spec = ProgramSpec(
            self.cache_spec, attention, matmuls, ACCELERATOR, recording=None, has_step_kernel=True
        )
        policy = sharding.abstract_params(config, "bfloat16", mesh, stacked=False)
        if is_fp8:
            policy = quantized.abstract_params(config, np.dtype("bfloat16"), mesh)
        if adapter:
            first = jax.tree.map(lambda x: x.astype("bfloat16"), lora.initial(config, adapter, 0))
            extra = lora.layer_params(config, adapter, first)
            policy = self._placed(
                jax.eval_shape(functools.partial(lora.attach, config), policy, extra)
            )
        self._weights = Weights(policy, drafter)
        self._ngrams = (
            self._placed(array(ACCELERATOR.ngram_slots, 2, dtype="uint32")) if design else None
        )

    @property
    def weight_bytes(self):
        """That a step must read: of the embeddings it needs only a few rows."""
        read = {name: x for name, x in self._weights.policy.items() if name != "embed"}
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(read))

    @property
    def held_bytes(self):
        """Its weights and its pool."""
        weights = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self._weights))
        return weights + sharding.device_bytes(self.cache_spec.abstract(self.pages, self.states))

    @property
    def token_bytes(self):
        """Of one token's keys and values in one layer."""
        return 2 * self.config.num_kv_heads * self.config.head_dim * 2

    def step(self, rows, strategy, top_p=1, layers=None, recording=None):
        """With `layers`, the counts are scaled to a policy that has so many."""
        requests = job.requests([1] * rows, 1, self.config.vocab_size)
        for request in requests:
            request.pages = [[] for _ in self.cache_spec.groups.windows]
        running = {request: Slot(index) for index, request in enumerate(requests)}
        batch = decode_inputs(running, rows, self.cache_spec)
        metadata = sampling.stack(
            [sampling.settings(1, None, top_p, self.config.vocab_size)] * rows
        )
        slots, batch = self._placed((empty_slots(rows), batch._replace(sampling=metadata)))
        pool = self.cache_spec.abstract(self.pages, self.states)
        spec = self._spec._replace(recording=recording)
        arguments = spec, strategy, self._weights, pool, slots, self._ngrams, batch
        return self._count(self._compile(decode, *arguments), STEPS, layers)

    def prefill(self, segments):
        inputs = self._placed(prefill_inputs([], segments, self.cache_spec))
        pool = self.cache_spec.abstract(self.pages, self.states)
        arguments = self._spec, self._weights, pool, self._ngrams, inputs
        return self._count(self._compile(prefill, *arguments), 1, None)

    def machine_code(self, rows, new):
        """Of the attention kernel alone."""
        config = self.config
        queries = array(rows, config.num_kv_heads, config.group, new, config.head_dim, dtype="f4")
        pages = self.cache_spec.abstract(self.pages).layers[0]
        shapes = (rows, table_width(self.cache_spec)), (rows,), (rows, new)
        mask = PagedMask(*(array(*shape, dtype="int32") for shape in shapes))
        mask = mask._replace(firsts=mask.masks if config.kind.window else None)
        program = jax.jit(functools.partial(paged_attention.attend, span=new))
        return absent.machine_code(self._devices[0], program, queries, *pages, mask)

    def _compile(self, program, *arguments):
        as_on_a_gpu = mock.patch.object(jax, "default_backend", return_value="gpu")
        with as_on_a_gpu, jax.default_device(self._devices[0]):
            return program.lower(*arguments).compile()

    def _count(self, compiled, step_count, layers):
        keys = self.cache_spec.abstract(self.pages).layers[0].keys
        shard = keys.sharding.shard_shape(keys.shape)
        pool_array, pool_type = (
            np.prod(shard) * keys.dtype.itemsize,
            str(list(shard)).replace(" ", ""),
        )
        count = moved = copies = 0
        for kernel in hlo.kernels(compiled, TOP_P_ROUNDS):
            times = (
                layers / self.config.num_layers if layers and "/verify/" in kernel.op.text else 1
            )
            own = kernel.bytes - 2 * pool_array * (kernel.is_pallas and pool_type in kernel.op.text)
            copies += own >= pool_array and kernel.op.bytes >= pool_array
            count += times
            moved += times * own
        return Step(
            scratch=compiled.memory_analysis().temp_size_in_bytes,
            pool_copies=int(copies),
            collectives=hlo.collectives(compiled),
            kernels=count / step_count,
            bytes=float(moved / step_count),
        )

    def _abstract_drafter(self, design):
        def shapes(fields):
            return {name: array(*field.shape, dtype="bfloat16") for name, field in fields.items()}

        params = shapes(design.outer_fields()) | {"layer": shapes(design.layer_fields())}
        vocab = array(eagle.default_vocab(self.config), dtype="int32")
        return self._placed(eagle.Eagle(params, vocab, design))

    def _placed(self, tree):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._everywhere), tree
        )
