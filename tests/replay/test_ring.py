from collections import Counter

import numpy as np
import pytest

from headrace import SampleBatch
from headrace.aggregator.assembly import decode
from headrace.aggregator.serving.packing import Packer
from headrace.replay.footprint import footprint
from headrace.replay.ring import ReplayRing


def fragment(first, unrolls):
    return Packer("w", 1).pack(SampleBatch({"n": first + np.arange(unrolls)}), 0)


def draws(ring, count):
    return decode([ring.draw() for _ in range(count)])["n"].tolist()


def test_draws_are_uniform_over_the_unrolls_of_the_newest_fragments():
    ring = ReplayRing(2, seed=0)
    for first, unrolls in [(0, 3), (10, 5), (20, 1), (30, 3)]:
        ring.add(fragment(first, unrolls))
    drawn = Counter(draws(ring, 8000))
    assert set(drawn) == {20, 30, 31, 32}
    assert list(drawn.values()) == pytest.approx([2000] * 4, rel=0.08)


def test_the_limit_in_bytes_holds_and_kept_fragments_stay():
    ring = ReplayRing(100, max_bytes=3 * footprint(fragment(0, 1)), seed=0)
    ring.keep(fragment(-1, 1))
    for first in range(20):
        ring.add(fragment(first, 1))
    assert ring.nbytes == 3 * footprint(fragment(0, 1))
    assert set(draws(ring, 100)) == {-1, 18, 19}
