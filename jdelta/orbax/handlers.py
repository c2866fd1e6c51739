"""Handlers for `CheckpointManager` and for the v1 `Checkpointer`, which share their arguments."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import v1

from jdelta.backends import words
from jdelta.errors import FormatError, StoreError
from jdelta.layout.program import Convert
from jdelta.layout.trees import PyTree
from jdelta.orbax import cleanup
from jdelta.orbax import writer as writing
from jdelta.orbax.writer import DeltaWriter
from jdelta.store import pins
from jdelta.sync.subscriber import Subscriber


class DeltaCheckpointHandler(ocp.AsyncCheckpointHandler):
    """The handler of `DeltaSave` and `DeltaRestore` for `CheckpointManager`."""

    async def async_save(self, directory: Any, args: "DeltaSave") -> list[Any]:
        pinned = writing.begin(args.writer, args.params, directory)

        async def commit() -> None:
            writing.finish(args.writer, await asyncio.to_thread(pinned.result), directory)

        return [ocp.future.CommitFutureAwaitingContractedSignals(commit())]

    def save(self, directory: Any, args: "DeltaSave") -> None:
        report = writing.begin(args.writer, args.params, directory).result()
        writing.finish(args.writer, report, directory)

    def restore(self, directory: Any, args: "DeltaRestore | None" = None) -> PyTree:
        return _restore(str(directory), args or DeltaRestore())

    def metadata(self, directory: Any) -> dict[str, jax.ShapeDtypeStruct]:
        return _shapes(str(directory))


@ocp.args.register_with_handler(DeltaCheckpointHandler, for_save=True)
@dataclasses.dataclass
class DeltaSave(ocp.args.CheckpointArgs):
    """An item that is saved as the next version of the writer's stream."""

    writer: DeltaWriter
    """The stream's writer. Use one for all of a run's checkpoints, so that each is a delta."""
    params: PyTree
    """The tree to save. Its names, shapes and dtypes must be the same at every step."""


@ocp.args.register_with_handler(DeltaCheckpointHandler, for_restore=True)
@dataclasses.dataclass
class DeltaRestore(ocp.args.CheckpointArgs):
    """The arguments for restoring and verifying an item that `DeltaSave` saved."""

    like: PyTree = None
    """Arrays or `ShapeDtypeStruct`s that give the result's structure and shardings. The arrays'
    values are never used. By default the result is a flat dict on the default device."""
    convert: Convert | None = None
    """A JAX function from the flat dict of saved tensors to the result, as for a `Subscriber`."""
    strict: bool = True
    """Whether to refuse `like` if it and the item both have tensors left over, as a `Subscriber`
    does."""


@v1.handlers.register_handler
class DeltaCheckpointableHandler:
    """The handler of `DeltaSave` and `DeltaRestore` for the v1 `Checkpointer`."""

    async def save(self, directory: Any, checkpointable: DeltaSave) -> Awaitable[None]:
        writer = checkpointable.writer
        pinned = writing.begin(writer, checkpointable.params, directory.path)

        async def commit() -> None:
            report = await asyncio.to_thread(pinned.result)
            writing.finish(writer, report, await directory.await_creation())

        return commit()

    async def load(self, directory: Any, abstract_checkpointable: Any = None) -> Awaitable[PyTree]:
        given = isinstance(abstract_checkpointable, DeltaRestore)
        # A restore is a collective, so it cannot wait for a background thread.
        params = _restore(str(directory), abstract_checkpointable if given else DeltaRestore())
        return asyncio.sleep(0, params)

    async def metadata(self, directory: Any) -> DeltaRestore:
        return DeltaRestore(_shapes(str(directory)))

    def is_handleable(self, checkpointable: Any) -> bool:
        return isinstance(checkpointable, DeltaSave)

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool:
        return isinstance(abstract_checkpointable, DeltaRestore)


def _restore(folder: str, args: DeltaRestore) -> PyTree:
    """Reads the item's version from the first stream that has it whole."""
    reference = _reference(folder)
    like = jax.tree.map(_abstract, args.like)
    problems = []
    for stream, _, _ in pins.holders(folder, reference):
        url = str(stream.store).rstrip("/")
        if url != pins.resolve(folder, pins.OWN_STREAM):
            with contextlib.suppress(StoreError):  # What is read-only is safe already.
                cleanup.protect(url)
        subscriber = Subscriber(url, like=like, convert=args.convert, strict=args.strict)
        try:
            subscriber.sync(reference.version, timeout=0)
        except FormatError as error:
            problems.append(error.with_traceback(None))  # That would hold on to the weights.
        else:
            return subscriber.params
    raise problems[0]


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=getattr(leaf, "format", leaf.sharding)
        )
    return leaf


def _shapes(folder: str) -> dict[str, jax.ShapeDtypeStruct]:
    _, _, commit = pins.follow(folder, _reference(folder))
    return {t.name: jax.ShapeDtypeStruct(t.shape, words.jax_dtype(t.dtype)) for t in commit.tensors}


def _reference(folder: str) -> pins.Reference:
    if (reference := pins.read_reference(folder)) is None:
        raise FormatError(f"{folder} has no {pins.REFERENCE}, so it was not saved with DeltaSave")
    return reference
