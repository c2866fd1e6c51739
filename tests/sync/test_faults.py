"""Whichever store operation fails, before or after it takes effect, no wrong weights are served."""

import contextlib
import itertools

import numpy as np
import pytest
import tensorstore as ts
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import jdelta
from jdelta.store import retention
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import audit
from tests.arrays import assert_same, changed, flip_in_memory, versions
from tests.sync.streams import intercepted


@contextlib.contextmanager
def failing(index, landed, lasting=False):
    """Fails operation number `index`, or every one from it on, before or after it takes effect."""
    count = itertools.count()

    def hook(verb, key):
        number = next(count)
        if number == index or (lasting and number > index):
            raise jdelta.StoreError(f"injected failure to {verb} {key}")

    with intercepted(**{"after" if landed else "before": hook}) as seen:
        yield seen


class World:
    """A publisher and a subscriber that carry on after any `StoreError`."""

    def __init__(self):
        self.url = ts.KvStore.open("memory://").result()
        self.rng = np.random.default_rng(0)
        self.trees = versions(self.rng, 1, {"a": (30, 20), "b": (50,)})
        self.publisher = None
        self.subscriber = jdelta.Subscriber(self.url)
        self.served = None  # The step that the subscriber last reported.
        self.promised = {}  # The step of each version whose commit was reported.

    def publish(self, share=0.05):
        self.trees.append(changed(self.rng, self.trees[-1], share))
        with contextlib.suppress(jdelta.StoreError):
            self.publisher = self.publisher or jdelta.Publisher(self.url, snapshot_every=3, keep=2)
            report = self.publisher.publish(self.trees[-1], step=len(self.trees) - 1).result()
            assert self.promised.setdefault(report.version, report.step) == report.step

    def stop(self):
        with contextlib.suppress(jdelta.StoreError):
            if self.publisher:
                self.publisher.close()
        self.publisher = None

    def sync(self, prefetch=False):
        if prefetch:
            self.subscriber.prefetch().exception()
        # Retention may delete a route while it is being read, which is a FormatError.
        with contextlib.suppress(jdelta.StoreError, jdelta.WaitError, jdelta.FormatError):
            report = self.subscriber.sync(timeout=0)
            assert self.promised.get(report.version, report.step) == report.step
            self.served = report.step

    def collect(self):
        with contextlib.suppress(jdelta.StoreError, jdelta.UsageError):
            retention.collect(Stream(Store(self.url)), keep=1)

    def check(self):
        if self.subscriber.version is not None:
            assert_same(self.subscriber.params, self.trees[self.served])

    def check_recovery(self):
        self.stop()
        self.publish()
        self.stop()
        self.sync()
        assert self.served == len(self.trees) - 1
        self.check()
        assert all(v.readable and not v.damage for v in audit.verify(Stream(Store(self.url))))


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.slow
def test_a_failure_at_every_operation_of_a_run(landed):
    for index in itertools.count():
        world = World()
        with failing(index, landed) as seen:
            for (
                action
            ) in "publish sync publish stop publish publish sync publish stop collect sync".split():
                getattr(world, action)()
                world.check()
        assert world.served is not None
        world.check_recovery()
        if index >= len(seen):
            break
    assert {verb for verb, _ in seen} == {"read", "write", "list", "delete"}


faults = st.tuples(st.integers(0, 30), st.booleans(), st.booleans())


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()

    @rule(fault=faults, share=st.sampled_from([0, 0.05, 0.5, 1]))
    def publish(self, fault, share):
        with failing(*fault):
            self.world.publish(share)

    @rule()
    def publish_unharmed(self):
        self.world.publish()

    @rule(fault=faults, prefetch=st.booleans(), harm=st.booleans())
    def sync(self, fault, prefetch, harm):
        subscriber = self.world.subscriber
        before = subscriber.version
        with failing(*fault):
            self.world.sync(prefetch)
        assert before is None or subscriber.version >= before
        if harm and before is not None:
            flip_in_memory(subscriber.params["a"])
            self.world.stop()
            self.world.sync()

    @rule(fault=faults)
    def collect(self, fault):
        with failing(*fault):
            self.world.collect()

    @rule(fault=faults)
    def restart_publisher(self, fault):
        with failing(*fault):
            self.world.stop()

    @rule()
    def restart_subscriber(self):
        self.world.subscriber = jdelta.Subscriber(self.world.url)

    @invariant()
    def serves_what_was_published(self):
        self.world.check()

    def teardown(self):
        self.world.check_recovery()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=60, stateful_step_count=30)
