"""A model's config and tokenizer files, which travel with a stream as one object."""

import os
import pathlib

import xxhash

from jdelta.errors import FormatError, UsageError
from jdelta.format import envelope
from jdelta.format.manifest import Commit
from jdelta.store import keys
from jdelta.store.stream import Stream

# Only these are stored or written, so no name from a stream becomes a path, and no code travels.
NAMES = (
    "added_tokens.json chat_template.jinja chat_template.json config.json generation_config.json "
    "merges.txt preprocessor_config.json processor_config.json special_tokens_map.json "
    "spiece.model tokenizer.json tokenizer.model tokenizer_config.json vocab.json vocab.txt"
).split()


def read(folder: str | os.PathLike[str]) -> dict[str, bytes]:
    path = pathlib.Path(folder).expanduser()
    return {name: (path / name).read_bytes() for name in NAMES if (path / name).is_file()}


def pack(folder: str | os.PathLike[str]) -> bytes:
    if not (files := read(folder)):
        raise UsageError(f"{folder} is not a folder with a config.json or tokenizer files")
    return envelope.dump(files)


def name(packed: bytes | None, parent: Commit | None) -> str | None:
    """What the next version refers to. With no files of its own, it has its parent's."""
    if packed is None:
        return parent.files if parent else None
    return xxhash.xxh3_128_hexdigest(packed)


def store(stream: Stream, stream_id: str, packed: bytes | None, parent: Commit | None) -> None:
    if packed and name(packed, None) != name(None, parent):
        stream.store.write(keys.files(stream_id, xxhash.xxh3_128_hexdigest(packed)), packed)


def load(stream: Stream, stream_id: str, commit: Commit) -> dict[str, bytes]:
    if commit.files is None:
        return {}
    key = keys.files(stream_id, commit.files)
    with stream.store.checking(key):
        if (packed := stream.read_record(key, key)) is None:
            raise FormatError(f"{key}, the config and tokenizer files of {commit}, is missing")
        files = envelope.load(packed, dict[str, bytes], key)
    return {name: files[name] for name in NAMES if name in files}
