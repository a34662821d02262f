"""Several learners, each with a stream of its own."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from headrace import MLPPolicy, OptionError, env_spaces, read_recording, sample_stream
from headrace.connectors import NormalizeObservations, ObservationConnector
from headrace.testing import CountingEnv
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.config import WorkerConfig
from headrace.workers.fleet import connector_sync
from headrace.workers.policy_set import SinglePolicy
from tests.support import assert_no_counted_step_repeats, assert_same, run_script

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
        counters = WorkerCounters(0, serial + 1, rank)
        counters.begin([0, 1, 127, 128, 1000][run])
        firsts.append(counters.next_episode_id)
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


class Tally(ObservationConnector):
    """It cannot combine its updates, and their order matters."""

    def __init__(self):
        self.seen = []

    def observe(self, obs, state, prev_actions, prev_rewards, *, learn):
        return obs, state

    def get_state(self):
        return list(self.seen)

    def set_state(self, state):
        self.seen = list(state)

    def merge_updates(self, updates):
        self.seen.append(updates)


def two_ranks(connectors, updates):
    """The connectors and the sync of each, where rank 1 has taken in the updates."""
    spaces, ranks = env_spaces("CartPole-v1"), []
    for rank in range(2):
        policy = MLPPolicy(*spaces, {"connectors": connectors})
        policies = SinglePolicy(WorkerConfig("CartPole-v1", policy), spaces, 0, 0, adopt=True)
        ranks.append((policy.connectors, connector_sync.ConnectorSync(policies, rank)))
    ranks[1][1].merge([{policies.ids[0]: update} for update in updates])
    return ranks


def moments(value):
    return {"count": np.array(1), "mean": np.full(4, float(value)), "m2": np.zeros(4)}


def test_a_late_first_sync_counts_every_step_and_merges_in_order():
    ranks = two_ranks([NormalizeObservations(), Tally()], [{"0": moments(n), "1": n} for n in range(1000)])
    offers = pickle.loads(pickle.dumps([sync.offer() for _, sync in ranks]))
    for connectors, sync in ranks:
        sync.adopt(offers)
        normaliser, tally = connectors.get_state()
        assert (normaliser["count"], tally) == (1000, list(range(1000)))
        np.testing.assert_allclose(normaliser["mean"], 499.5)
        np.testing.assert_allclose(normaliser["m2"], np.var(range(1000)) * 1000)


def test_only_updates_that_cannot_be_combined_pile_up_and_too_many_are_refused_on_every_rank(monkeypatch):
    monkeypatch.setattr(connector_sync, "_MOST_UNSYNCED_BYTES", 1000)
    ranks = two_ranks([NormalizeObservations()], [{"0": moments(n)} for n in range(200)])
    ranks[0][1].adopt([sync.offer() for _, sync in ranks])
    assert ranks[0][0].get_state()[0]["count"] == 200
    ranks = two_ranks([Tally()], [{"0": n} for n in range(200)])
    for _, sync in ranks:
        with pytest.raises(OptionError, match=r"Rank 1's connectors.*combine_updates"):
            sync.adopt([each.offer() for _, each in ranks])
    assert ranks[1][0].get_state() == (list(range(200)),)


@pytest.mark.slow
def test_ranks_that_only_torch_knows_of_share_no_episode_and_sync_their_connectors(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("RANK", "0")  # As from a launcher that numbers only the nodes.
    program = """
        import os, torch, headrace
        from torch import distributed

        def stream(**options):
            options |= dict(policy_config={"connectors": [headrace.connectors.NormalizeObservations()]}, seed=0)
            return headrace.sample_stream("CartPole-v1", headrace.MLPPolicy, num_workers=0, **options)

        def learner(rank):
            with stream() as early:
                distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
                try:
                    early.workers.sync_connectors()
                except headrace.OptionError as error:
                    print("after torch.distributed.init_process_group()" in str(error), flush=True)
            with stream(world_size=1) as alone:
                alone.workers.sync_connectors()
            with stream() as own:
                batch = own.next_batch()
                connectors = own.workers.local_worker().policy.connectors
                before = connectors.get_state()[0]["count"]
                own.workers.sync_connectors()
                facts = set(batch["eps_id"]), batch["actions"].tolist(), before, connectors.get_state()[0]["count"]
            distributed.all_gather_object(both := [None, None], facts)
            ids, actions, before, after = zip(*both)
            assert not ids[0] & ids[1] and actions[0] != actions[1]
            assert after[0] == after[1] == sum(before) > 0
            distributed.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(learner, nprocs=2)
    """
    assert run_script(tmp_path, program).count("True") == 2
