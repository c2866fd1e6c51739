"""The space that Orbax steps take, and the memory that `publish` and `checkout` need."""

import pathlib
import tempfile

import orbax.checkpoint as ocp
import safetensors.numpy

from benchmarks import probes, speed, traces
from jdelta.interop import checkout, publish
from jdelta.orbax import DeltaRestore, DeltaSave, DeltaWriter


def space(stream, steps):
    """Bytes for a run's last steps, through the handler and through plain Orbax."""
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = pathlib.Path(folder, "ours"), pathlib.Path(folder, "theirs")
        with (
            DeltaWriter(ours / "stream") as writer,
            ocp.CheckpointManager(ours) as deltas,
            ocp.CheckpointManager(theirs) as plain,
        ):
            for step, tree in enumerate(traces.from_stream(stream, steps)):
                deltas.save(step, args=ocp.args.Composite(policy=DeltaSave(writer, tree)))
                plain.save(step, args=ocp.args.Composite(policy=ocp.args.StandardSave(tree)))
        with ocp.CheckpointManager(ours) as deltas:
            for step, tree in enumerate(traces.from_stream(stream, steps)):
                found = deltas.restore(step, args=ocp.args.Composite(policy=DeltaRestore(tree)))
                speed.check(found["policy"], tree)
        return {"handler_bytes": probes.on_disk(ours), "orbax_bytes": probes.on_disk(theirs)}


def command_memory(old, new, times):
    """Peak bytes for a larger model: to publish two versions, and to check out the second."""
    with tempfile.TemporaryDirectory() as folder:
        file, url, found = pathlib.Path(folder, "model.safetensors"), f"{folder}/stream", {}
        for name, tree in {"first publish": old, "second publish": new}.items():
            safetensors.numpy.save_file(traces.repeated(tree, times), file)
            found[name] = probes.peak(list, publish.from_path(file, url))[1]
        for kind in ("hf", "orbax"):
            found[f"{kind} checkout"] = probes.peak(checkout.to_folder, url, f"{url}-{kind}", kind)[
                1
            ]
        return {"file_bytes": file.stat().st_size, "peak_bytes": found}
