"""The parts of a ReplayBuffer that grow without being copied whole."""

import resource
import sys
from collections import deque

import numpy as np
import pytest

from headrace.replay.buffer.sum_tree import SumTree
from headrace.replay.buffer.table import GrowingZeros, IndexQueue


@pytest.mark.parametrize("huge_pages", [False, True])
@pytest.mark.parametrize("keep_views", [False, True])
def test_an_array_keeps_its_values_and_grows_by_zeros(huge_pages, keep_views):
    memory, views = GrowingZeros(np.dtype(np.int64), huge_pages), []
    for count in (1, 700, 701, 300_000, 900_000):
        old = len(memory.array)
        memory.grow(count)
        np.testing.assert_array_equal(memory.array, np.r_[1 : old + 1, np.zeros(count - old, int)])
        memory.array[:] = np.arange(1, count + 1)
        if keep_views:
            views.append(memory.array[-1:])
    assert [view.item() for view in views] == ([1, 700, 701, 300_000, 900_000] if keep_views else [])


@pytest.mark.skipif(sys.platform != "linux", reason="needs mremap")
def test_growing_an_array_touches_none_of_its_pages():
    memory = GrowingZeros(np.dtype(np.uint8), huge_pages=False)
    memory.grow(1 << 27)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    memory.grow(1 << 28)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 50


def test_an_array_that_cannot_grow_stays_as_it_was():
    memory = GrowingZeros(np.dtype(np.uint8), huge_pages=False)
    memory.grow(3)
    memory.array[:] = 7
    with pytest.raises(OSError):
        memory.grow(1 << 62)
    assert memory.array.tolist() == [7, 7, 7]


def test_a_queue_is_first_in_first_out_across_its_blocks():
    random, queue, model = np.random.default_rng(0), IndexQueue(), deque()
    for pushed, popped in random.choice([0, 1, 100, 8191, 8192, 20_000], (60, 2)).tolist():
        indices = random.integers(1 << 40, size=pushed)
        queue.push(indices)
        model.extend(indices.tolist())
        assert queue.pop(popped).tolist() == [model.popleft() for _ in range(min(popped, len(model)))]
        assert len(queue) == len(model)
    assert queue.as_array().tolist() == list(model)


def test_a_sum_tree_keeps_its_masses_as_it_gains_levels():
    tree, keys = SumTree(np.random.default_rng(0)), [3, 5000, 70_000, 1_100_000]
    for number, key in enumerate(keys, 1):
        tree.reserve(key + 1)
        tree.update(np.array([key]), np.array([5.0 - number]))
    tree.reserve(3_000_000)
    drawn, counts = np.unique(tree.sample(20_000)[0], return_counts=True)
    assert drawn.tolist() == keys
    np.testing.assert_allclose(counts / 20_000, [0.4, 0.3, 0.2, 0.1], atol=0.015)
    assert tree.greatest_mass() == 4
