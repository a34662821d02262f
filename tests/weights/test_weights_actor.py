"""A worker on another node asks for weights only when there are any, and samples on while they download."""

import threading
from unittest import mock

import numpy as np
import pytest
import ray

from headrace.core.interfaces import ALL_WEIGHTS
from headrace.weights import weights_actor
from headrace.weights.broadcaster import Broadcaster
from tests.support import eventually

pytestmark = pytest.mark.slow


class Rig:
    def __init__(self):
        self.broadcaster = Broadcaster(120)
        self.publish()
        self.reader = self.broadcaster.address().open_remote(120)
        self.broadcaster.serve_remote_readers()
        self.reader._call = mock.Mock(wraps=self.reader._call)
        assert self.value(self.reader.newer_than(-1)) == 0

    def publish(self):
        version = self.broadcaster.version + 1
        self.broadcaster.publish(self.broadcaster.prepare({ALL_WEIGHTS: np.full(100_000, version)}, version, 60))

    def value(self, snapshot):
        (value,) = np.unique(snapshot.parts[ALL_WEIGHTS].content.load())
        assert value == snapshot.version
        return value


@pytest.fixture
def rig(ray_cluster):
    rig = Rig()
    yield rig
    rig.broadcaster.close()


def test_a_reader_makes_no_call_between_broadcasts_and_follows_a_replaced_actor(rig):
    eventually(lambda: rig.reader.newer_than(0) is None and rig.reader._call.call_args.args[0] == "wait_for_newer")
    calls = rig.reader._call.call_count
    assert [rig.reader.newer_than(0) for _ in range(100)] == [None] * 100
    assert rig.reader._call.call_count == calls
    rig.publish()
    eventually(lambda: rig.reader.newer_than(0))
    ray.kill(rig.broadcaster.relay.actors()[0])
    rig.publish()
    assert rig.value(rig.reader.newer_than(1, needed=2)) == 2


def test_a_slow_download_holds_up_only_a_worker_whose_weights_are_too_old(rig, monkeypatch):
    begun = threading.Event()
    may_end = threading.Event()

    def slow(snapshot, timeout_s, by_value=weights_actor.by_value):
        begun.set()
        assert may_end.wait(60)
        return by_value(snapshot, timeout_s)

    monkeypatch.setattr(weights_actor, "by_value", slow)
    rig.publish()
    eventually(lambda: rig.reader.newer_than(0) is None and begun.is_set())
    rig.publish()
    assert rig.reader.newer_than(0, needed=0) is None
    threading.Timer(0.1, may_end.set).start()
    assert rig.value(rig.reader.newer_than(0, needed=2)) == 2
