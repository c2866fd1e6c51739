"""The weight transfer engine that each of vLLM's workers makes."""

import dataclasses
import gc
import traceback
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec
import torch
from vllm.config import VllmConfig, WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngine

from jdelta.errors import MismatchError, StoreError, UsageError
from jdelta.store.kv import DEFAULT_TIMEOUT
from jdelta.sync.report import SyncReport
from jdelta.vllm import support
from jdelta.vllm.protocol import Status, stream_name
from jdelta.vllm.subscriber import RankSubscriber

Info = TypeVar("Info")


@dataclasses.dataclass
class InitInfo:
    """The `init_info` of `init_weight_transfer_engine`."""

    url: str | dict[str, Any] | list[str]
    """The stream, or a list of its relays to try in turn."""
    prefetch: bool | None = None
    """Whether to wait for the next version after each update, and stage it while the model runs.

    By default it does, unless the model may sleep: the device's memory is then another's.
    """
    store_timeout: float = DEFAULT_TIMEOUT
    strict: bool = True
    """Whether to refuse a stream if it and the model both have tensors left over."""
    scratch: list[str] = dataclasses.field(default_factory=list)
    """Patterns for the names of tensors that the model makes as it runs, from no weights."""


@dataclasses.dataclass
class UpdateInfo:
    """The `update_info` of `update_weights`. With no version or step, it means the newest."""

    version: int | None = None
    step: int | None = None
    timeout: float = 60.0
    """Seconds to wait for that version to be published. The worker can do nothing meanwhile."""
    digest: str | None = None
    """The digest that the version must have. Any other is refused before anything is written."""
    keep_cache: bool = False
    """Whether to keep the keys and values that the old weights computed, and go on using them."""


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
        support.check(vllm_config)
        self.subscriber: RankSubscriber | None = None
        self._init_info: InitInfo | None = None
        self._report: SyncReport | None = None  # Of this subscriber's last update that succeeded.
        self._staging: Future[int | None] | None = None
        self._is_refused = False
        # These two are about the weights, so they outlast a subscriber. An update clears them.
        self._is_blank = vllm_config.load_config.load_format == "dummy"
        self._is_damaged = False

    def parse_init_info(self, init_dict: dict[str, Any]) -> InitInfo:
        return _parse("init_info", init_dict, InitInfo)

    def parse_update_info(self, update_dict: dict[str, Any]) -> UpdateInfo:
        return parse_update_info(update_dict)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Subscribes to the stream of `init_info`, in place of any other."""
        subscriber = RankSubscriber(
            init_info.url,
            self.model,
            self.vllm_config,
            strict=init_info.strict,
            is_blank=self._is_blank,
            scratch=init_info.scratch,
            store_timeout=init_info.store_timeout,
        )
        if self.subscriber and self._init_info and self._init_info.scratch == init_info.scratch:
            subscriber.weights = self.subscriber.weights  # Its plan may fit the new stream too.
        self.shutdown()
        self.subscriber = subscriber
        self._init_info = init_info

    def start_weight_update(self) -> None:
        """Does nothing, since weights are patched where they are."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """Syncs to the version that `update_info` names, and notes what a failure leaves."""
        subscriber = self._require_subscriber()
        subscriber.expected_digest = update_info.digest
        self._staging = None
        try:
            self._report = subscriber.sync(
                update_info.version, update_info.timeout, step=update_info.step
            )
        except BaseException as error:
            self._is_damaged |= subscriber.is_damaged
            self._is_refused = isinstance(error, UsageError | MismatchError)
            _free_locals(error)
            raise
        self._is_blank = self._is_damaged = self._is_refused = False

    def finish_weight_update(self) -> None:
        """Starts to prefetch the next version, if prefetching is on."""
        if self.subscriber is None or self._init_info is None or self.subscriber.version is None:
            return
        prefetch = self._init_info.prefetch
        if prefetch or (prefetch is None and not self.model_config.enable_sleep_mode):
            self.subscriber.prefetch(self.subscriber.version + 1)

    def shutdown(self) -> None:
        if self.subscriber:
            self.subscriber.close()
        self.subscriber = self._init_info = self._report = self._staging = None
        self._is_refused = False

    # vLLM calls the methods above, and `control.py` those below.

    def stage(self, version: int) -> None:
        """Starts to download a version in the background."""
        self._staging = self._require_subscriber().prefetch(version)

    def unstage(self) -> None:
        """Ends any prefetch and frees what it staged, until the next update or staging."""
        if self.subscriber:
            self.subscriber.unstage()
        self._staging = None

    def forget_weights(self, are_discarded: bool) -> None:
        """Drops what is known of the weights, which vLLM has discarded or loaded by other means."""
        self._is_blank = self._is_damaged = are_discarded
        self._report = self._staging = None
        if self.subscriber:
            self.subscriber.forget_weights(is_blank=are_discarded)

    def abstain(self, reason: str) -> None:
        """Fails the update that other data-parallel engines are beginning without this one."""
        if self.subscriber:
            self.subscriber.abstain(reason)

    def status(self) -> Status:
        """Returns what this rank holds. It reads neither the weights nor the store."""
        is_staging = self._staging is not None and not self._staging.done()
        error = self._staging.exception() if self._staging and not is_staging else None
        status = Status(
            stream=stream_name(self._init_info.url) if self._init_info else None,
            scratch=tuple(self._init_info.scratch) if self._init_info else (),
            is_staging=is_staging,
            # An update may find a way around any other failure, as through a snapshot.
            staging_error=str(error) if isinstance(error, StoreError) else None,
            is_damaged=self._is_damaged,
            is_refused=self._is_refused,
        )
        report = self._report
        if report is None or self._require_subscriber().version != report.version:
            return status
        return dataclasses.replace(
            status,
            version=report.version,
            step=report.step,
            digest=report.digest,
            bytes_read=report.bytes_read + report.bytes_prefetched,
        )

    def _require_subscriber(self) -> RankSubscriber:
        if self.subscriber is None:
            raise UsageError("there is no stream yet; call init_weight_transfer_engine with a url")
        return self.subscriber


def _free_locals(error: BaseException | None) -> None:
    """Frees the tensors that an error's frames hold. vLLM takes back its loan of memory next."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


def parse_update_info(given: dict[str, Any]) -> UpdateInfo:
    """Checks an `update_info`, and fills in its defaults."""
    return _parse("update_info", given, UpdateInfo)


def _parse(label: str, given: dict[str, Any], kind: type[Info]) -> Info:
    """Converts a dict to the dataclass `kind`, and raises for an unknown key or a wrong type."""
    known = list(kind.__annotations__)
    for key in given if isinstance(given, dict) else ():
        if key not in known:
            raise UsageError(f"{label} has {key!r}, and jdelta takes only {', '.join(known)}")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{label} is not usable: {error}") from None
