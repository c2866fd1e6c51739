"""The methods that the plug-in adds to vLLM's `collective_rpc`. Clients import this without vLLM.

Each returns a list of one `Status`, as a dict.
"""

import dataclasses
from typing import Any

from jdelta.store import specs

STATUS = "jdelta_status"
STAGE = "jdelta_stage"  # Takes `version`, and starts to download it in the background.
UPDATE = "jdelta_update"  # Takes the fields of an `update_info`. Pauses, updates and resumes.


@dataclasses.dataclass(frozen=True)
class Status:
    """The state of one rank's weights, or of a whole engine's."""

    stream: str | None = None
    """The stream's name, with no credentials. None before `init_weight_transfer_engine`."""
    scratch: tuple[str, ...] = ()
    """The patterns that the `init_info` gave for scratch tensors."""
    version: int | None = None
    """The version that is held. None until an update has checked the weights."""
    step: int | None = None
    digest: str | None = None
    """The digest of the live weights, at the last update."""
    bytes_read: int = 0
    """The bytes read for the last update, with its staging."""
    paused_seconds: float = 0.0
    """The time for which the last `jdelta_update` kept requests waiting."""
    is_staging: bool = False
    staging_error: str | None = None
    """The error from the store, if it could not be read for the last staging."""
    is_damaged: bool = False
    """Whether the weights are unfit to serve until an update succeeds."""
    is_refused: bool = False
    """Whether the last update found that the model cannot follow the stream."""
    is_paused: bool = False
    is_asleep: bool = False

    def holds(self, version: int | None, digest: str | None) -> bool:
        """Returns whether the weights are whole, and have that version and that digest."""
        is_known = self.digest is not None and not self.is_damaged
        return is_known and (self.version, self.digest) == (version, digest)


def stream_name(url: str | dict[str, Any] | list[str]) -> str:
    """Names the `url` of an `init_info`, as `Status.stream` does."""
    if isinstance(url, list):
        return ", ".join(map(stream_name, url))
    if isinstance(url, str) and "://" not in url:
        return url  # Links are not resolved, so that every machine gives the same name.
    return specs.describe(specs.make(url))
