"""Under a lag bound, a turn-based game's unrolls lose only the rows that are too old, and each seat as many."""

from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.classic import tictactoe_v3

import headrace
from headrace import RolloutWorker
from headrace.core.interfaces import Allowance
from tests.support import balanced
from tests.workers.multi_agent.support import Turns, Varied, check_against_log, rows_of


def with_new_weights_each_time(worker, count):
    """The batches that are kept, and those that are dropped, at a bound of 0."""
    kept, dropped = [], []
    for version in range(count):
        worker.set_weights({}, version)
        for produced in worker.as_producer().produce(Allowance(oldest_useful=version)):
            rows = [row for row in rows_of(produced.batch) if row["policy"] not in produced.league.frozen]
            assert all((row["weights_version"] < version) == produced.is_dropped for row in rows)
            (dropped if produced.is_dropped else kept).append(produced.batch)
    return kept, dropped


@settings(max_examples=40)
@given(st.text("abc", min_size=1, max_size=8), st.integers(1, 3), st.integers(1, 6), st.booleans())
def test_each_step_is_kept_or_dropped_once_with_its_true_state_and_successor(order, num_envs, length, in_teams):
    log = {}
    with RolloutWorker(
        partial(Turns, order, log), Varied, num_envs, length, 0, keep_agents_together=in_teams
    ) as worker:
        kept, dropped = with_new_weights_each_time(worker, 6)
        happened = set(log)
        kept += [worker.sample() for _ in range(len(order) + 3)]
    told = {tuple(row["obs"]) for batch in kept + dropped for row in rows_of(batch)}
    assert happened <= told
    check_against_log(kept + dropped, {obs: log[obs] for obs in told})
    if in_teams:
        assert all(batch.teams()["valid"].sum() == batch.count for batch in kept + dropped if batch)


@pytest.mark.parametrize("in_teams", [False, True])
@pytest.mark.parametrize(("order", "length"), [("ab" * 9, 1), ("ab" * 9, 4), ("ababa", 4), ("abc" * 7, 3)])
def test_every_seat_loses_the_same_share_of_its_rows(order, length, in_teams):
    with RolloutWorker(partial(Turns, order), Varied, 1, length, 0, keep_agents_together=in_teams) as worker:
        both = with_new_weights_each_time(worker, 100)
    kept, dropped = [Counter(row["agent_id"] for batch in batches for row in rows_of(batch)) for batches in both]
    shares = [dropped[agent] / (kept[agent] + dropped[agent]) for agent in set(order)]
    assert 0 < max(shares) <= min(shares) + 0.02 and max(shares) < 1 / length


def test_small_batches_favour_no_seat_for_its_fuller_unrolls():
    options = {"num_workers": 0, "num_envs_per_worker": 2, "rollout_fragment_length": 10, "train_batch_size": 35}
    with headrace.sample_stream(
        partial(Turns, "ababa"), Varied, broadcast_interval=1, max_policy_lag=0, seed=0, **options
    ) as stream:
        seats = Counter(row["agent_id"] for _ in range(200) for row in rows_of(stream.next_batch()))
    assert seats["b"] / seats.total() == pytest.approx(0.4, abs=0.015)


def test_against_a_frozen_opponent_fragments_come_to_end_where_nothing_is_lost():
    with RolloutWorker(partial(Turns, "ab" * 50), Varied, 1, 3, policies=["a", "b"], policies_to_train=["b"]) as worker:
        _, dropped = with_new_weights_each_time(worker, 12)
    assert sum(batch.count for batch in dropped) <= 2 and all(list(batch) == ["b"] for batch in dropped)


def test_a_round_keeps_its_agents_side_by_side_after_a_row_was_dropped():
    with RolloutWorker(partial(Turns, "ab" * 50), Varied, 1, 4, keep_agents_together=True) as worker:
        kept, dropped = with_new_weights_each_time(worker, 8)
    assert dropped
    for view in (batch.teams() for batch in kept):
        ticks = view["obs"][..., 2][view["valid"].all(axis=2)]
        assert len(ticks) >= 3 and (ticks[:, 1] == ticks[:, 0] + 1).all()


@pytest.mark.parametrize("in_teams", [False, True])
def test_a_stream_counts_and_records_the_rows_that_it_drops_and_drops_few(tmp_path, in_teams):
    options = {"num_workers": 0, "num_envs_per_worker": 2, "rollout_fragment_length": 20, "train_batch_size": 65}
    options |= {"max_policy_lag": 0, "broadcast_interval": 1, "keep_agents_together": in_teams, "seed": 0}
    with headrace.sample_stream(tictactoe_v3.env, output=tmp_path, **options) as stream:
        batches = [stream.next_batch()["default_policy"] for _ in range(20)]
        stats = balanced(stream)
    assert 0 < stats["num_steps_dropped"] < 0.08 * stats["num_steps_sampled"]
    seats = Counter(agent for steps in batches for agent in steps["agent_id"][steps["valid"]])
    recorded, next_t = Counter(), Counter()
    for steps in headrace.read_recording(tmp_path):
        for eps_id, agent, t in zip(steps["eps_id"], steps["agent_id"], steps["t"], strict=True):
            assert t == next_t[eps_id, agent]
            next_t[eps_id, agent] += 1
            recorded[agent] += 1
    assert recorded.total() == stats["num_steps_sampled"]
    assert seats["player_2"] / seats.total() == pytest.approx(recorded["player_2"] / recorded.total(), abs=0.01)
