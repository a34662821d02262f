import gc
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from headrace import MultiAgentBatch, Recorder, RolloutWorker, SampleBatch, sample_stream
from headrace.aggregator import wire
from headrace.aggregator.decoding import decode
from headrace.aggregator.serving.packing import Packer
from headrace.core.batch.episodes import RECORD, DetailLog, Episodes
from headrace.core.codec import layout
from headrace.core.report import Report
from headrace.replay.ring import ReplayRing, RingState, footprint
from tests.replay.recordings.conftest import Steps


def fresh_fragment(first, unrolls):
    return Packer("w", 1).pack(SampleBatch({"n": first + np.arange(unrolls)}), 0)


def fragment(first, unrolls):
    return fresh_fragment(first, unrolls).for_replay()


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
    ring.load(RingState(kept=[fragment(-1, 1)]))
    for first in range(20):
        ring.add(fragment(first, 1))
    assert ring.nbytes == 3 * footprint(fragment(0, 1))
    assert set(draws(ring, 100)) == {-1, 18, 19}


def with_details(batch):
    log = DetailLog()
    for agent in range(8):
        log.note(("agents", agent, "length"), [(0, 3)])
    return Packer("w", 1).pack(batch, 0, Episodes(np.zeros(1, RECORD), log.take([0])))


KINDS = {
    "one step": lambda number: fresh_fragment(number, 1),
    "many unrolls of one step": lambda number: fresh_fragment(number, 64),
    "images": lambda number: Packer("w", 3).pack(Steps("large image").fragment(3), 0),
    "episodes with details": lambda number: with_details(Steps().fragment(1)),
    "policies": lambda number: with_details(MultiAgentBatch({name: Steps().fragment(1) for name in "abcd"})),
    "plain, of many lengths": lambda number: Packer("w", 999).pack(SampleBatch({"n": np.zeros(1 + number, bool)}), 0),
    "episodes": lambda number: Packer("w", 9).pack(SampleBatch({"n": np.zeros(600, bool)}, lengths=[10, 20] * 20), 0),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("received", [False, True], ids=["made here", "received"])
@pytest.mark.parametrize("kept", [0, 20])
@pytest.mark.slow
def test_the_limit_in_bytes_is_within_half_again_of_real_memory(kind, received, kept):
    limit = 40 * footprint(KINDS[kind](50).for_replay())
    tracemalloc.start()
    try:
        ring = ReplayRing(10**6, limit)
        for number in range(100):
            made = KINDS[kind](number)
            made = wire.loads(wire.dumps(Report([made]))).fragments[0] if received else made
            ring.load(RingState(kept=[made.for_replay()]) if number < kept else RingState([made.for_replay()]))
        layout.layout_of.cache_clear(), layout.layout_from_text.cache_clear(), gc.collect()
        with_ring, full = tracemalloc.get_traced_memory()[0], ring.full
        del ring
        gc.collect()
        held = with_ring - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert full and limit / 1.5 < held < limit * 1.5


def test_pinned_demonstrations_stay_within_the_limit_in_bytes(tmp_path):
    with RolloutWorker(env="CartPole-v1", num_envs=4, seed=0) as worker, Recorder(tmp_path) as recorder:
        recorder.write(worker.sample())
    options = {"num_workers": 0, "rollout_fragment_length": 1, "train_batch_size": 4, "replay_proportion": 1}
    with sample_stream("CartPole-v1", replay_buffer_num_slots=999, replay_buffer_max_bytes=30_000, **options) as stream:
        assert stream.fill_replay(tmp_path)
        assert 25_000 < stream.stats()["replay_bytes"] <= 30_000
