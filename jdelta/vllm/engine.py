"""The weight transfer engine that each of vLLM's workers makes."""

import dataclasses
from typing import Any, TypeVar

import msgspec
import torch
from vllm.config import VllmConfig, WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngine

from jdelta.errors import UsageError
from jdelta.store.kv import DEFAULT_TIMEOUT
from jdelta.vllm import support
from jdelta.vllm.subscriber import RankSubscriber

Info = TypeVar("Info")


@dataclasses.dataclass
class InitInfo:
    """The `init_info` of `init_weight_transfer_engine`."""

    url: str | dict[str, Any] | list[str]
    """The stream, or a list of its relays to try in turn."""
    prefetch: bool | None = None
    """After each update, wait for the next version and stage it while the model runs.

    By default it does, unless the model may sleep: the device's memory is then another's.
    """
    store_timeout: float = DEFAULT_TIMEOUT
    strict: bool = True
    """Refuse a stream if it and the model both have tensors left over."""
    scratch: list[str] = dataclasses.field(default_factory=list)
    """Patterns for the names of tensors that the model makes as it runs, from no weights."""


@dataclasses.dataclass
class UpdateInfo:
    """The `update_info` of `update_weights`. With no version or step, it means the newest."""

    version: int | None = None
    step: int | None = None
    timeout: float = 60.0
    """Seconds to wait for that version to be published. The worker can do nothing meanwhile."""


class Engine(WeightTransferEngine):
    """Moves one rank's part of the model along a stream, together with the other ranks."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(
        self,
        config: WeightTransferConfig,
        vllm_config: VllmConfig,
        device: torch.device,
        model: torch.nn.Module,
    ) -> None:
        super().__init__(config, vllm_config, device, model)
        support.check(vllm_config, model)
        self.subscriber: RankSubscriber | None = None
        self._prefetches = False
        self._is_blank = vllm_config.load_config.load_format == "dummy"  # Until the first update.

    def parse_init_info(self, init_dict: dict[str, Any]) -> InitInfo:
        return _parse("init_info", init_dict, InitInfo)

    def parse_update_info(self, update_dict: dict[str, Any]) -> UpdateInfo:
        return _parse("update_info", update_dict, UpdateInfo)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        subscriber = RankSubscriber(
            init_info.url,
            self.model,
            self.vllm_config,
            strict=init_info.strict,
            is_blank=self._is_blank,
            scratch=init_info.scratch,
            store_timeout=init_info.store_timeout,
        )
        self.shutdown()
        self.subscriber = subscriber
        may_sleep = self.model_config.enable_sleep_mode
        self._prefetches = not may_sleep if init_info.prefetch is None else init_info.prefetch

    def start_weight_update(self) -> None:
        """Weights are patched where they are, so there is nothing to prepare."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self.subscriber is None:
            raise UsageError("there is no stream yet; call init_weight_transfer_engine with a url")
        self.subscriber.sync(update_info.version, update_info.timeout, step=update_info.step)
        self._is_blank = False

    def finish_weight_update(self) -> None:
        version = self.subscriber.version if self.subscriber else None
        if self.subscriber and self._prefetches and version is not None:
            self.subscriber.prefetch(version + 1)

    def shutdown(self) -> None:
        if self.subscriber:
            self.subscriber.close()
        self.subscriber = None


def _parse(label: str, given: dict[str, Any], kind: type[Info]) -> Info:
    known = list(kind.__annotations__)
    for key in given if isinstance(given, dict) else ():
        if key not in known:
            raise UsageError(f"{label} has {key!r}, and jdelta takes only {', '.join(known)}")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{label} is not usable: {error}") from None
