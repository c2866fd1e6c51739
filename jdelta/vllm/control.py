"""Keeps weight updates safe beside vLLM's scheduler: pauses, caches, sleep and failures.

A worker's transfer engine cannot see the scheduler, and vLLM has no hook for this. But plug-ins
load in the process of its `EngineCore` too, and every update passes through the core's
`collective_rpc`, whether it comes over HTTP or from `LLM`. `register` sends those calls here.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.v1.engine import (
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequestType,
    FinishReason,
)
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.request import RequestStatus

from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.vllm import protocol
from jdelta.vllm.engine import parse_update_info
from jdelta.vllm.protocol import Status

Answer = list[dict[str, Any]]  # `collective_rpc` returns a list, and its route passes dicts on.

_STAYS_PAUSED = (
    "the weights are not whole, so generation stays paused until a weight update succeeds"
)


class UpdateController:
    """Stands between one `EngineCore` and its callers. All of it runs on the core's own thread."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._executor = core.model_executor
        self._rank_status = Status()  # Kept, since a call to the workers interrupts their steps.
        self._paused_seconds = 0.0
        self._is_session_open = False  # Between vLLM's start and finish of an update.
        self._is_pausing = False  # While `_update` waits for the steps in flight.
        self._owns_pause = False  # Whether the pause is jdelta's to end, and not the user's.
        self._is_discarded = False  # From a sleep at level 2 until the next attempt to load.
        self._methods: dict[str, Callable[..., Any]] = {
            "init_weight_transfer_engine": self._init,
            "shutdown_weight_transfer_engine": self._shutdown,
            "start_weight_update": self._start,
            "update_weights": self._update_weights,
            "finish_weight_update": self._finish,
            "reload_weights": self._reload_weights,
            "reset_weights": self._reset_weights,
            protocol.STATUS: self._status,
            protocol.STAGE: self._stage,
            protocol.UPDATE: self._update,
        }
        # vLLM's subclasses override these, so they are replaced on the instance.
        self._pause_scheduler = _replace(core, "pause_scheduler", self._pause_for_user)
        self._resume_scheduler = _replace(core, "resume_scheduler", self._resume_for_user)
        self._sleep_workers = _replace(self._executor, "sleep", self._sleep)
        if not isinstance(core, EngineCoreProc):
            self._step_scheduler = _replace(core, "step_fn", self._step)

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Handles the methods that concern the weights, and passes the others to the workers."""
        if isinstance(method, str) and method in self._methods:
            return self._methods[method](*args, **kwargs or {})
        return self._executor.collective_rpc(method, timeout, args, kwargs)

    # vLLM's own methods for updates.

    def _init(self, init_info: dict[str, Any]) -> list[Any]:
        """Has every rank open the stream of `init_info`."""
        return self._call_and_refresh("init_weight_transfer_engine", init_info)

    def _shutdown(self) -> list[Any]:
        return self._call_and_refresh("shutdown_weight_transfer_engine")

    def _start(self) -> list[Any]:
        """Begins vLLM's update session on every rank."""
        self._check_awake()
        results = self._executor.collective_rpc("start_weight_update")
        self._is_session_open = True
        return results

    def _update_weights(self, update_info: dict[str, Any] | list[dict[str, Any]]) -> list[Any]:
        """Resets the caches unless they are to be kept, and has every rank sync."""
        self._check_awake()
        infos = update_info if isinstance(update_info, list) else [update_info]  # One for a rank.
        # First, so that if this fails the weights stay. No step can come before the update.
        if not all(isinstance(info, dict) and info.get("keep_cache") is True for info in infos):
            try:
                self._reset_caches()
            except Exception as error:
                self._call_engines("abstain", str(error))
                raise
        self._is_discarded = False
        try:
            results = self._call_and_refresh("update_weights", update_info)
        except BaseException:
            self._is_session_open = False  # The workers have ended it.
            raise
        self._core.set_weight_version(str(self._rank_status.version))  # Responses carry it.
        return results

    def _finish(self) -> list[Any]:
        """Ends vLLM's update session, and the pause if that is jdelta's."""
        self._check_awake()  # It may start a prefetch.
        self._is_session_open = False
        results = self._executor.collective_rpc("finish_weight_update")
        self._end_own_pause()
        return results

    def _reload_weights(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Has vLLM load the weights itself, and suspends serving if that fails."""
        self._forget_weights(are_discarded=True)  # They are, if this fails partway.
        try:
            results = self._executor.collective_rpc("reload_weights", args=args, kwargs=kwargs)
        except BaseException:
            self._suspend_serving()
            raise
        self._forget_weights(are_discarded=False)
        self._end_own_pause()
        return results

    def _reset_weights(self) -> list[Any]:
        """Has vLLM discard the weights, and suspends serving until they are loaded again."""
        self._forget_weights(are_discarded=True)
        self._suspend_serving()
        return self._executor.collective_rpc("reset_weights")

    # jdelta's methods.

    def _status(self) -> Answer:
        """Returns the engine's `Status`. It asks the workers only while they are staging."""
        if self._rank_status.is_staging:
            self._refresh()
        status = dataclasses.replace(
            self._rank_status,
            paused_seconds=self._paused_seconds,
            is_paused=self._core.is_scheduler_paused(),
            is_asleep=self._is_asleep(),
        )
        return [dataclasses.asdict(status)]

    def _stage(self, version: int) -> Answer:
        """Has every rank start to download a version, and returns the status."""
        self._check_awake()
        self._call_engines("stage", version)
        self._refresh()
        return self._status()

    def _update(self, **update_info: Any) -> Answer | Future[Answer]:
        """Pauses, updates and resumes in one call, so a caller that dies leaves nothing paused.

        A pause of the user's is left in place. vLLM answers once a returned future is done.
        """
        info = parse_update_info(update_info)
        core = self._core
        if self._rank_status.holds(info.version, info.digest):
            self._paused_seconds = 0.0
            return self._status()
        self._check_awake()
        is_paused = core.is_scheduler_paused()
        is_stepping = core.scheduler.has_unfinished_requests() or core.batch_queue
        if self._is_pausing or (is_paused and is_stepping):
            raise UsageError("the engine is still pausing; send the update again once it has")
        update = functools.partial(self._update_while_paused, update_info, time.perf_counter())
        if is_paused:
            return update()
        self._owns_pause = True
        pausing = self._pause(clear_cache=not info.keep_cache)
        if pausing is None:
            return update()
        answer: Future[Answer] = Future()

        def when_paused(_: Future[None]) -> None:
            self._is_pausing = False
            try:
                pausing.result()
                answer.set_result(update())
            except Exception as error:
                answer.set_exception(error)
            finally:
                # After such a callback the core sleeps on its queue, even if it now has work.
                core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
                self._end_own_pause()

        self._is_pausing = True
        pausing.add_done_callback(when_paused)
        return answer

    def _update_while_paused(self, update_info: dict[str, Any], started: float) -> Answer:
        """Starts, runs and finishes an update, ends jdelta's pause, and returns the status."""
        try:
            if not self._is_session_open:  # A script that died may have left one.
                self._start()
            try:
                self._update_weights(update_info)
            finally:
                # Even after a failure that was undone, vLLM is not ready until an update finishes.
                if not self._rank_status.is_damaged:
                    if not self._is_session_open:
                        self._start()
                    self._finish()
        finally:
            self._end_own_pause()
        self._paused_seconds = time.perf_counter() - started
        return self._status()

    # Pausing and sleeping.

    def _pause(self, *, clear_cache: bool) -> Future[None] | None:
        """Holds the requests in flight, and queues new ones. A future means it is not done yet."""
        try:
            # Requests that are kept may still need the multimodal processor's cache.
            return self._pause_scheduler("keep", clear_cache, reset_mm_cache=False)
        except Exception:
            self._end_own_pause()
            raise

    def _pause_for_user(self, *args: Any, **kwargs: Any) -> Future[None] | None:
        """Pauses the scheduler at the user's request, so that jdelta will not resume it."""
        self._owns_pause = False
        return self._pause_scheduler(*args, **kwargs)

    def _resume_for_user(self) -> None:
        """Resumes, or else leaves that to the update that has to come first."""
        self._owns_pause = self._is_pausing or self._rank_status.is_damaged
        if not self._owns_pause:
            self._resume_scheduler()
        elif self._rank_status.is_damaged:
            self._suspend_serving()
            if not self._is_discarded:
                raise UsageError(_STAYS_PAUSED)
            logger.warning(
                _STAYS_PAUSED
            )  # `wake_up` resumes, and to wake and then update is no mistake.

    def _end_own_pause(self) -> None:
        """Resumes if the pause is jdelta's, unless the weights are damaged or asleep."""
        if self._owns_pause and not (self._rank_status.is_damaged or self._executor.is_sleeping):
            self._owns_pause = False
            self._resume_scheduler()

    def _suspend_serving(self) -> None:
        """Keeps damaged weights from serving. New requests get a 503, so they can go elsewhere."""
        if not self._core.is_scheduler_paused():
            self._owns_pause = True
            self._pause(clear_cache=False)
        self._core.reject_new_requests = True  # Until the scheduler resumes.

    def _step(self) -> tuple[dict[int, EngineCoreOutputs], bool]:
        """Steps a core in its caller's process, where `LLM` would spin on a paused scheduler."""
        if not self._rank_status.is_damaged:
            return self._step_scheduler()
        logger.warning(_STAYS_PAUSED)
        failed = self._core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR)
        outputs = [
            EngineCoreOutput(x.request_id, [], finish_reason=FinishReason.ERROR) for x in failed
        ]
        return {0: EngineCoreOutputs(outputs=outputs)}, False

    def _sleep(self, level: int = 1) -> None:
        """Stops any prefetch and puts the workers to sleep. Level 2 discards the weights."""
        if self._is_asleep():
            return self._sleep_workers(level)  # It only warns.
        self._call_engines("unstage")  # A prefetch with the compact codec reads the weights.
        self._sleep_workers(level)
        if level == 2:
            self._forget_weights(are_discarded=True)
        return None

    def _is_asleep(self) -> bool:
        return "weights" in self._executor.sleeping_tags

    def _check_awake(self) -> None:
        if self._is_asleep():
            raise UsageError(
                "the weights are asleep, so they cannot be updated; "
                "wake them first, as with /wake_up?tags=weights"
            )

    def _reset_caches(self) -> None:
        """Drops all that the old weights computed. Running requests are computed again."""
        if not self._core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise UsageError(
                "the KV connector did not reset its cache, so the weights were not updated; "
                "try again, or accept what the old weights cached with keep_cache"
            )
        self._core.reset_encoder_cache()

    # The workers.

    def _call_and_refresh(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of the workers that may change what they hold, even if it fails."""
        try:
            return self._executor.collective_rpc(method, args=args)
        finally:
            self._refresh()
            if self._rank_status.is_damaged:
                self._suspend_serving()

    def _forget_weights(self, *, are_discarded: bool) -> None:
        self._call_engines("forget_weights", are_discarded)
        self._is_discarded = are_discarded
        self._refresh()

    def _refresh(self) -> None:
        """Asks every rank for its status, and keeps their combination."""
        ranks: list[Status] = self._call_engines("status")
        errors = [rank.staging_error for rank in ranks if rank.staging_error]
        self._rank_status = dataclasses.replace(
            ranks[0],  # The ranks move together, and compute one digest between them.
            bytes_read=sum(rank.bytes_read for rank in ranks),
            is_staging=any(rank.is_staging for rank in ranks),
            staging_error=errors[0] if errors else None,
            is_damaged=any(rank.is_damaged for rank in ranks),
        )

    def _call_engines(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of every worker's transfer engine, and returns the results."""
        return self._executor.collective_rpc(_call_engine, args=(method, *args))


def _call_engine(worker: Any, method: str, *args: Any) -> Any:
    """Calls a method of a worker's `jdelta.vllm.engine.Engine`. It runs in that worker."""
    return getattr(worker.weight_transfer_engine, method)(*args)


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces a method of one object, and returns the method that it had."""
    original = getattr(owner, name)
    # vLLM checks a call against the signature, and a bound method cannot be given another.
    setattr(owner, name, functools.wraps(original)(functools.partial(replacement)))
    return original
