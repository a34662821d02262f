"""A reader takes no lock, so the learner may overwrite the weights at any point of a read."""

import os

import numpy as np
import pytest

from headrace.core.interfaces import ALL_WEIGHTS
from headrace.weights.shared import SharedReader, SharedWriter
from headrace.weights.snapshot import Snapshotter


class Rig:
    def __init__(self):
        self.writer, self.version = SharedWriter(), -1
        self.snapshotter, self.reader = Snapshotter(self.writer.allocate), SharedReader(self.writer.address)

    def publish(self, parts=None):
        self.version += 1
        # Each index is longer than the one before.
        small = {("connectors", str(number)): 0 for number in range(self.version)}
        parts = parts or {ALL_WEIGHTS: np.full(100_000, self.version), **small}
        self.writer.publish(self.snapshotter.take(parts, self.version))

    def read(self):
        version, parts = self.reader.newer_than(-1)
        return version, np.unique(parts[ALL_WEIGHTS].content.load()).tolist()


@pytest.fixture(params=["memfd", "temporary file"])
def rig(request, monkeypatch):
    if request.param != "memfd":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    rig = Rig()
    yield rig
    rig.reader.close()
    rig.writer.close()


def test_an_index_that_is_replaced_during_a_read_is_read_again(rig, monkeypatch):
    def overtaken(file, size, offset, read=os.pread):
        if offset and rig.version == 0:
            rig.publish()
        return read(file, size, offset)

    rig.publish()
    monkeypatch.setattr(os, "pread", overtaken)
    assert rig.read() == (1, [1])


@pytest.mark.parametrize("broadcasts", [1, 2, 3, 4])
def test_arrays_that_may_be_overwritten_during_a_read_are_read_again(rig, monkeypatch, broadcasts):
    def overtaken(*args, copy=rig.reader._copy):
        while rig.version < broadcasts:
            rig.publish()
        rig.writer.allocate(800_500)[:] = 255  # The learner is in the middle of the next one.
        return copy(*args)

    rig.publish()
    monkeypatch.setattr(rig.reader, "_copy", overtaken)
    assert rig.read() == ((0, [0]) if broadcasts == 1 else (broadcasts, [broadcasts]))


def test_only_changed_parts_are_read_and_the_file_stops_growing(rig):
    sizes = []
    for version in range(20):
        rig.publish({("weights", "same"): np.ones(50_000), ("weights", "new"): np.full(50_000, version)})
        sizes.append(os.path.getsize(rig.writer.address.path))
    assert len(set(sizes[3:])) == 1
    assert list(rig.reader.newer_than(0).parts) == [("weights", "new")]
    assert rig.reader.newer_than(-1).parts["weights", "same"].content.load().sum() == 50_000
    assert rig.reader.newer_than(19) is None


def test_another_processes_file_is_not_taken_for_the_learners(rig):
    with pytest.raises(OSError, match="another process"):
        SharedReader(rig.writer.address._replace(token=bytes(16)))


def test_the_memory_for_a_lone_policys_broadcasts_comes_with_its_first_weights(rig):
    sizes = set()
    for version in range(6):
        rig.publish({ALL_WEIGHTS: np.full(100_000, version)})
        sizes.add(os.path.getsize(rig.writer.address.path))
    assert len(sizes) == 1
    assert rig.read() == (5, [5])
