"""Several learners, each with a stream of its own."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from headrace import MLPPolicy, OptionError, read_recording, sample_stream
from headrace.connectors import NormalizeObservations
from headrace.testing import CountingEnv
from headrace.workers.identity import Identity
from tests.support import assert_no_counted_step_repeats, assert_same

OPTIONS = {"num_workers": 0, "num_envs_per_worker": 3, "rollout_fragment_length": 7, "train_batch_size": 40, "seed": 0}


def test_ranks_share_a_seed_and_shapes_but_no_step_id_or_folder(tmp_path, monkeypatch):
    batches = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "3")
        with sample_stream(CountingEnv, output=tmp_path, output_run_id="job", **OPTIONS) as stream:
            batches.append(stream.next_batch())
    assert_no_counted_step_repeats(batches)
    assert {batch["obs"].shape for batch in batches} == {(42, 4)}
    assert not set(batches[0]["actions"].tolist()) & set(batches[1]["actions"].tolist())
    assert sorted(path.name for path in tmp_path.glob("*/job*")) == ["job-rank-0", "job-rank-1", "job-rank-2"]
    assert sum(batch.count for batch in read_recording(tmp_path)) == 3 * 42
    with sample_stream(CountingEnv, rank=1, world_size=3, **OPTIONS) as given:
        assert_same(given.next_batch()["obs"], batches[1]["obs"])
    with sample_stream(CountingEnv, world_size=1, **OPTIONS) as alone:
        assert_same(alone.next_batch()["obs"], batches[0]["obs"])


def test_no_two_workers_ranks_or_runs_share_episode_ids():
    firsts = []
    for serial, rank, run in np.ndindex(20, 20, 5):
        identity = Identity(0, serial + 1, rank)
        identity.begin([0, 1, 127, 128, 1000][run])
        firsts.append(identity.next_episode_id)
    assert min(firsts) > 0 and max(firsts) < 2**63
    assert np.diff(sorted(firsts)).min() >= 2**30


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rank": 2, "world_size": 2}, "below world_size"), ({"world_size": 2}, "which learner"), ({"rank": -1}, "rank")],
)
def test_a_rank_that_cannot_be_is_refused(options, message, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(OptionError, match=message):
        sample_stream(CountingEnv, **OPTIONS, **options)


def run_ranks(ranks):
    """Each takes another number of batches between its calls, and the last none at all."""
    offers, barrier = [None] * len(ranks), Barrier(len(ranks), timeout=60)

    def learner(place):
        def all_gather(offer):
            offers[place] = offer
            barrier.wait()
            gathered = list(offers)
            barrier.wait()
            return gathered

        config = {"connectors": [NormalizeObservations()]}
        options = OPTIONS | {"rank": ranks[place], "world_size": len(ranks), "policy_config": config}
        with sample_stream("CartPole-v1", MLPPolicy, **options) as stream:
            policy, own_rows = stream.workers.local_worker().policy, 0
            for _ in range(3):
                before = policy.connectors.get_state()[0]["count"]
                for _ in range(len(ranks) - 1 - place):
                    stream.next_batch()
                own_rows += policy.connectors.get_state()[0]["count"] - before
                stream.workers.sync_connectors(all_gather)
            return policy.connectors.get_state(), policy.get_weights(), own_rows

    with ThreadPoolExecutor(len(ranks)) as pool:
        return [pool.submit(learner, place) for place in range(len(ranks))]


def test_synced_connectors_are_equal_and_count_each_ranks_rows_once():
    results = [future.result() for future in run_ranks([0, 1, 2])]
    for state, weights, _ in results[1:]:
        assert_same((state, weights), results[0][:2])
    assert results[0][0][0]["count"] == sum(rows for _, _, rows in results) > results[0][2] > 0


def test_if_two_learners_claim_one_rank_both_are_told():
    assert ["ranks [1, 1]" in str(future.exception()) for future in run_ranks([1, 1])] == [True, True]
