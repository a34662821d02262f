"""A reader takes no lock, so the learner may overwrite the weights at any point of a read."""

import os

import numpy as np
import pytest

from headrace.weights.shared import Board, SharedReader
from headrace.weights.snapshot import Snapshotter, thaw


@pytest.mark.parametrize("moment", ["index", "arrays"])
def test_weights_that_are_overwritten_during_a_read_are_read_again(ray_cluster, monkeypatch, moment):
    def snapshot(version):
        # The index of version 0 is shorter than that of any later one.
        small = {f"part {number}": 0 for number in range(version)}
        return Snapshotter().take({None: [np.full(100_000, version), np.full(100_000, version)], **small}, version)

    board, versions = Board(), [1, 2]
    board.share(snapshot(0))
    reader = SharedReader(board.address)
    name, read = ("pread", os.pread) if moment == "index" else ("preadv", os.preadv)

    def overtaken(file, size, offset):
        while offset and versions:
            board.post(snapshot(versions.pop(0)))
        return read(file, size, offset)

    monkeypatch.setattr(os, name, overtaken)
    version, parts = reader.newer_than(-1)
    assert (version, np.unique(thaw(parts[None])).tolist()) == (2, [2])
    reader.close()
    board.close()
