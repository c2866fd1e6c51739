"""Publishing checkpoints that are on disk."""

import functools
import os
import pathlib
from collections.abc import Iterator

from jdelta.format import codecs
from jdelta.interop import groups, sources, trl
from jdelta.store import model_files
from jdelta.store.kv import Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream
from jdelta.sync import arguments
from jdelta.sync.report import PublishReport


def from_path(
    location: str | os.PathLike[str],
    url: Url,
    *,
    select: str | None = None,
    dtype: str | None = None,
    codec: str = "fast",
    snapshot_every: int = 50,
    step: int | None = None,
    files: str | os.PathLike[str] | None = None,
) -> Iterator[PublishReport]:
    """One version; or for a folder of TRL's patches, one for each step that the stream lacks."""
    path, cast = pathlib.Path(location).expanduser(), arguments.float_dtype(dtype)
    is_trl = trl.is_patches(path)
    found = dict(trl.read(path)) if is_trl else {step: sources.read(path)}
    narrowed = {label: sources.narrow(source, select, cast) for label, source in found.items()}
    packed = model_files.pack(files or path) if files or model_files.read(path) else None
    stream = Stream(Store(url))
    publish = functools.partial(groups.publish, stream, codec=codecs.checked_name(codec))
    stream.store.check_writable()
    stream.store.check_atomic()
    head = stream.open()
    done = (
        stream.version(head.id, head.newest).metadata.get("trl_step", 0) if head.newest >= 0 else 0
    )
    for label, source in narrowed.items():
        if not is_trl or (label or 0) > done:
            metadata = arguments.metadata_json({"trl_step": label} if is_trl else None)
            yield publish(
                source,
                snapshot_every=snapshot_every,
                step=label,
                metadata_json=metadata,
                files=packed,
            )
