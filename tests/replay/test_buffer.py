from collections import Counter

import numpy as np
import pytest

from headrace.aggregator.serving.packing import Cutter
from headrace.replay.ring import ReplayBuffer


def fragment(first, unrolls):
    made = Cutter("w", 1).cut({"n": np.arange(unrolls)}, 0)
    return made._replace(unrolls=[u._replace(fragment=first + i) for i, u in enumerate(made.unrolls)])


def test_draws_are_uniform_over_the_unrolls_of_the_newest_fragments():
    buffer = ReplayBuffer(2, seed=0)
    for first, unrolls in [(0, 3), (10, 5), (20, 1), (30, 3)]:
        buffer.add(fragment(first, unrolls))
    drawn = Counter(buffer.draw().fragment for _ in range(8000))
    assert set(drawn) == {20, 30, 31, 32}
    assert list(drawn.values()) == pytest.approx([2000] * 4, rel=0.08)


def test_the_limit_in_bytes_holds_and_kept_fragments_stay():
    buffer = ReplayBuffer(100, max_bytes=3 * fragment(0, 1).nbytes, seed=0)
    buffer.keep(fragment(-1, 1))
    for first in range(20):
        buffer.add(fragment(first, 1))
    assert buffer.nbytes == 3 * fragment(0, 1).nbytes
    assert {buffer.draw().fragment for _ in range(100)} == {-1, 18, 19}
