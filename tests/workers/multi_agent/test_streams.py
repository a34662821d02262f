"""Multi-agent streams on Ray."""

from collections import Counter, defaultdict
from functools import partial

import pytest
import ray
from pettingzoo.classic import rps_v2

import headrace
from tests.workers.multi_agent.support import constant, rows_of

GAME = partial(rps_v2.env, max_cycles=4)


def until(stream, condition):
    """The rows of the first batch that meets the condition."""
    for _ in range(2000):
        if condition(rows := list(rows_of(stream.next_batch(timeout=60)))):
            return rows
    pytest.fail("No batch met the condition.")


@pytest.mark.parametrize("num_aggregation_workers", [0, 1], ids=["simple", "tree"])
@pytest.mark.slow
def test_batches_pass_an_aggregator_with_replay_a_lag_bound_and_a_resume(
    ray_cluster, tmp_path, num_aggregation_workers
):
    main, mix = constant(0), headrace.StrategySpec("old", ["paper", "scissors"])
    options = {"rollout_fragment_length": 6, "train_batch_size": 30, "replay_buffer_num_slots": 50}
    options |= {"replay_proportion": 1.0, "max_policy_lag": 1, "broadcast_interval": 2}
    aggregator = partial(headrace.TreeAggregator, num_aggregation_workers=1) if num_aggregation_workers else None
    aggregator = aggregator or headrace.SimpleAggregator
    with headrace.WorkerSet(
        GAME,
        num_workers=2,
        num_envs_per_worker=2,
        rollout_fragment_length=6,
        policies={"main": main, "paper": constant(1), "scissors": constant(2)},
        policies_to_train=["main"],
        policy_mapping_fn=lambda agent: "main" if agent == "player_0" else mix,
    ) as workers:
        rows = []
        with aggregator(workers, **options) as stream:
            for _ in range(60):
                main.action = (stream.stats()["weights_version"] + 1) % 3
                batch = stream.next_batch(timeout=60)
                assert 30 <= batch.count < 36
                rows += [
                    row | {"lag": stream.stats()["weights_version"] - row["weights_version"]} for row in rows_of(batch)
                ]
            stats = stream.stats()
            stream.save(tmp_path / "state")
        with aggregator(workers, resume_from=tmp_path / "state", **options) as stream:
            resumed = list(rows_of(stream.next_batch(timeout=60)))
            assert stream.stats()["num_steps_delivered"] > stats["num_steps_delivered"]

    def key(row):
        return row["eps_id"], row["agent_id"], row["t"]

    fresh = [row for row in rows if not row["replayed"]]
    assert set(Counter(map(key, fresh)).values()) == {1}
    assert (stats["num_steps_delivered"], stats["num_steps_replayed"]) == (len(fresh), len(rows) - len(fresh))
    assert stats["num_steps_sampled"] == sum(
        stats[f"num_steps_{what}"] for what in ("delivered", "dropped", "buffered")
    )
    assert 0.4 < stats["num_steps_replayed"] / len(rows) < 0.55
    assert max(row["lag"] for row in fresh if row["policy"] == "main") <= 1
    for row in rows:
        assert row["actions"] == {"main": row["weights_version"] % 3, "paper": 1, "scissors": 2}[row["policy"]]
        assert row["state_in"] == row["t"] and row["truncateds"] == (row["t"] == 3)
        if row["policy"] == "main":  # It sees the other's move next.
            assert row["rewards"] == [0, 1, -1][(row["actions"] - row["next_obs"]) % 3]
    assert any(row["replayed"] for row in resumed)
    assert not {key(row) for row in resumed if not row["replayed"]} & set(map(key, rows))


def test_a_snapshot_added_mid_run_plays_on_every_worker_and_on_a_replacement(ray_cluster):
    main, opponents = constant(1), headrace.StrategySpec("opponents", ["first"])
    with headrace.sample_stream(
        GAME,
        num_workers=1,
        rollout_fragment_length=8,
        train_batch_size=64,
        policies={"main": main, "first": constant(0)},
        policies_to_train=["main"],
        policy_mapping_fn=lambda agent: "main" if agent == "player_0" else opponents,
        policy_map_capacity=1,
    ) as stream:
        stream.next_batch(timeout=60)
        opponents.add("snapshot")
        stream.workers.add_policy("snapshot", main)
        main.action = 2
        before = until(stream, lambda rows: any(row["policy"] == "snapshot" for row in rows))

        opponents.add("not sent yet")
        ray.kill(stream.workers.remote_workers()[0])
        after = until(stream, lambda rows: all(row["eps_id"] > before[0]["eps_id"] + 2**30 for row in rows))
        after += [row for _ in range(5) for row in rows_of(stream.next_batch(timeout=60))]
        assert stream.stats()["num_worker_restarts"] == 1
    actions = defaultdict(set)
    for row in after:
        actions[row["policy"]].add(row["actions"])
    assert actions == {"main": {2}, "first": {0}, "snapshot": {1}}
