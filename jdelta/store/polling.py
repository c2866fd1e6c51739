"""Waiting between looks at a stream."""

import math
import random
import time
from collections.abc import Callable

from jdelta.errors import WaitError
from jdelta.format.head import Head
from jdelta.notices import Wait
from jdelta.store import keys
from jdelta.store.kv import Store

# A pause is a share of the wait so far, so backing off adds no more than that to any wait.
_SHARE = 1 / 20
_LEAST_SECONDS = 0.005
_MOST_LOCAL_SECONDS = 0.1
_MOST_REMOTE_SECONDS = 1.0


class Poll:
    """The pauses of one wait for `what`, which is a version or a step.

    Args:
        store: Where it will appear.
        what: Its name in messages.
        timeout: Seconds for the whole wait, or None.
        give_up: Ends it as a timeout does.
        within: A longer wait that this is a part of.
        hold: The most seconds for which a relay is asked to hold a request.
    """

    def __init__(
        self,
        store: Store,
        what: str,
        timeout: float | None,
        *,
        give_up: Callable[[], bool] = lambda: False,
        within: Wait | None = None,
        hold: float = 5.0,
    ) -> None:
        self.seconds = 0.0  # From the first pause to the end of the latest.
        self._store = store
        self._what = what
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._give_up = give_up
        self._wait = within or Wait()
        self._hold = hold
        self._first_pause: float | None = None

    def pause(self, head: Head | None, version: int, detail: str = "") -> None:
        """Waits until it is time to look for `version` again, or raises a `WaitError`.

        `head` is what the last look saw, and `detail` tells more of its newest version.
        """
        store = self._store
        now = time.monotonic()
        self._first_pause = self._first_pause or now
        left = self._deadline - now
        state = f"its newest is {head.newest}" if head and head.newest >= 0 else "it is empty"
        state = state + detail if head else "it is empty, is not a stream's, or has lost its head"
        if left <= 0 or self._give_up():
            raise WaitError(f"{self._what} did not appear in {store}: {state}")
        if head is None:
            self._wait.mention(f"there is no stream in {store} yet; waiting for one")
        else:
            self._wait.mention(f"waiting for {self._what} in {store}: {state}", is_usual=True)
        news = keys.news(version, min(left, self._hold, store.timeout / 2))
        if not (store.is_relay and store.read(news) is not None):
            time.sleep(max(min(self._delay(), left) - (time.monotonic() - now), 0))
        self.seconds = time.monotonic() - self._first_pause

    def _delay(self) -> float:
        most = _MOST_LOCAL_SECONDS if self._store.is_local else _MOST_REMOTE_SECONDS
        delay = min(max(_SHARE * self._wait.seconds, _LEAST_SECONDS), most)
        return delay * random.uniform(0.75, 1)  # So that many clients do not keep in step.
