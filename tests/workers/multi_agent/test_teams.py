"""`keep_agents_together`, `include_state` and `teams()`."""

from collections import Counter, defaultdict
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from mpe2.simple_adversary import simple_adversary
from mpe2.simple_spread import simple_spread
from pettingzoo.classic import tictactoe_v3

import headrace
from headrace import BatchError, MultiAgentBatch, OptionError, PolicySpec, RolloutWorker, StrategySpec
from tests.support import assert_same, balanced
from tests.workers.multi_agent.support import STAYS, Comers, Turns, Varied, check_against_log, constant, rows_of

SPREAD = partial(simple_spread.parallel_env, max_cycles=6)
TEAMS = {"keep_agents_together": True, "include_state": True}
TWO_POLICIES = {
    "policies": {"p": PolicySpec(Varied, config={"action": 100}), "q": PolicySpec(Varied, config={"action": 200})},
    "policy_mapping_fn": lambda agent: StrategySpec("either", ["p", "q"]),
}


def check_view_against_log(batches, log):
    told = {}
    for view in (batch.teams() for batch in batches):
        valid = view["valid"]
        for step, team, agent in zip(*valid.nonzero(), strict=True):
            row = {name: view[name][step, team, agent] for name in ("obs", "new_obs", "actions", "rewards")}
            ends = view["terminateds"][step, team, agent] or view["truncateds"][step, team, agent]
            assert tuple(row["obs"]) not in told
            told[tuple(row["obs"])] = row["actions"], row["rewards"], tuple(row["new_obs"]), ends
            assert view["policy_id"][step, team, agent] == {1: "p", 2: "q"}[row["actions"] // 100]
        first = *np.indices(valid.shape[:2]), valid.argmax(axis=2)
        assert (view["state"] == view["obs"][first][..., :3]).all()
        assert (view["new_state"] == view["new_obs"][first][..., :3]).all()
        assert (view["eps_id"] == np.where(valid, view["eps_id"][first][..., None], -1)).all()
        assert not view["rewards"][~valid].any() and valid.any(axis=2).all()
        at_start = np.take_along_axis(view["state_in"], valid.argmax(axis=0)[None], axis=0)[0]
        assert (view["initial_state"] == at_start).all()
    assert told.items() <= log.items() and len(told) == sum(batch.count for batch in batches)


@settings(max_examples=20)
@given(st.lists(st.sets(st.integers(0, 5), min_size=1), max_size=3), st.integers(1, 3), st.integers(1, 9))
def test_agents_that_come_and_go_are_lined_up_by_the_envs_step(others, num_envs, length):
    log, stays = {}, {"host": range(6)} | dict(zip(["quiet", "b", "longer name"], others, strict=False))
    with RolloutWorker(lambda: Comers(stays, log), None, num_envs, length, 0, **TWO_POLICIES, **TEAMS) as worker:
        batches = [worker.sample() for _ in range(4)]
    check_against_log(batches, log)
    check_view_against_log(batches, log)
    for view in (batch.teams() for batch in batches):
        assert view["valid"].shape[:2] == (length, num_envs)
        assert (view["obs"][..., :3] == view["state"][:, :, None])[view["valid"]].all()


@settings(max_examples=20)
@given(st.text("abc", min_size=1, max_size=8), st.integers(1, 3), st.integers(1, 9))
def test_a_turn_based_game_is_lined_up_by_rounds_and_loses_no_step(order, num_envs, length):
    log = {}
    with RolloutWorker(lambda: Turns(order, log), None, num_envs, length, 0, **TWO_POLICIES, **TEAMS) as worker:
        batches = [worker.sample() for _ in range(4)]
        happened = set(log)
        batches += [worker.sample() for _ in range(len(order))]
    check_view_against_log(batches, log)
    assert happened <= {tuple(row["obs"]) for batch in batches for row in rows_of(batch)}


def test_players_who_alternate_fill_every_round():
    with RolloutWorker(lambda: Turns("ababab"), Varied, 1, 6, **TEAMS) as worker:
        view = worker.sample().teams()
    assert view["obs"][:, 0, :, 2].tolist() == [[0, 1], [2, 3], [4, 5]] * 2


def test_the_state_of_simple_spread_is_its_agents_observations_also_after_an_episodes_last_step():
    with RolloutWorker(SPREAD, None, 2, 8, 0, **TEAMS) as worker:
        view = worker.sample().teams()
    assert view["agent_id"].tolist() == ["agent_0", "agent_1", "agent_2"]
    assert view["valid"].all() and view["truncateds"][5].all()
    assert_same([view["state"], view["new_state"]], [view[name].reshape(8, 2, 54) for name in ("obs", "new_obs")])
    assert (view["new_state"][:-1] == view["state"][1:]).all(axis=(1, 2)).tolist() == [True] * 5 + [False, True]


def test_no_column_is_added_unless_it_is_asked_for():
    def columns(**options):
        with RolloutWorker(SPREAD, rollout_fragment_length=2, **options) as worker:
            return set(worker.sample()["default_policy"])

    assert columns(include_state=True) - columns() == {"state", "new_state"}
    assert columns(keep_agents_together=True) - columns() == {"team", "team_step"}


def test_a_state_that_the_env_writes_to_again_is_copied():
    class Reusing(Comers):
        def state(self):
            vars(self).setdefault("buffer", np.zeros(3, np.int64))[:] = super().state()
            return {"all": self.buffer}

    with RolloutWorker(lambda: Reusing(STAYS), Varied, include_state=True) as worker:
        steps = worker.sample()["default_policy"]
    assert (steps["state"]["all"] == steps["obs"][:, :3])[steps["valid"]].all()


def test_a_replay_buffers_new_state_follows_n_steps_as_new_obs_does():
    buffer = headrace.ReplayBuffer(500, n_step=3, seed=0)
    with RolloutWorker(lambda: Comers(STAYS), Varied, include_state=True) as worker:
        buffer.add(worker.sample()["default_policy"])
    drawn = buffer.sample(100)
    assert (drawn["new_state"] == drawn["new_obs"][:, :3]).all()
    assert (drawn["new_state"][:, 2] - drawn["state"][:, 2]).max() == 3


def whole_teams(stream, batches):
    """How many teams of three were fresh, and how many replayed."""
    kinds, fresh = Counter(), set()
    for batch in islice(stream, batches):
        view = batch.teams()
        assert view["valid"].all() and view["valid"].shape[2] == 3 and view["valid"].size == batch.count
        assert (view["state"] == view["obs"].reshape(*view["state"].shape)).all()
        assert (view["replayed"] == view["replayed"][:1, :, :1]).all()
        for team, replayed in zip(view["team"].tolist(), view["replayed"][0, :, 0].tolist(), strict=True):
            assert replayed or team not in fresh
            kinds["replayed" if replayed else "fresh"] += 1
            fresh.add(team)
        balanced(stream)
    return kinds


MIXED = {
    "policies": ["a", "b", "frozen"],
    "policies_to_train": ["a", "b"],
    "policy_mapping_fn": lambda agent: "a" if agent == "agent_1" else StrategySpec("others", ["a", "b", "frozen"]),
    "rollout_fragment_length": 4,
    "num_envs_per_worker": 3,
    "train_batch_size": 30,
    "replay_proportion": 1.0,
    "replay_buffer_num_slots": 6,
    "seed": 0,
    **TEAMS,
}


def check_delivered_dropped_and_replayed_whole(tmp_path, **options):
    with headrace.sample_stream(SPREAD, **MIXED, **options) as stream:
        kinds = Counter()
        for _ in range(8):
            kinds += whole_teams(stream, 3)
            for _ in range(2):
                stream.broadcast_new_weights()
        dropped = stream.stats()["num_steps_dropped"]
        stream.save(tmp_path / "state")
    assert 0.35 < kinds["replayed"] / kinds.total() <= 0.52
    assert dropped % 12 == 0 and bool(dropped) == ("max_policy_lag" in options)
    with headrace.sample_stream(SPREAD, **MIXED, resume_from=tmp_path / "state", num_workers=0) as stream:
        assert whole_teams(stream, 1)["replayed"]


@pytest.mark.parametrize("options", [{}, {"max_policy_lag": 1}], ids=["no lag bound", "lag bound"])
def test_a_team_is_delivered_dropped_replayed_and_resumed_whole(tmp_path, options):
    check_delivered_dropped_and_replayed_whole(tmp_path, num_workers=0, **options)


def test_teams_that_were_saved_in_format_version_1_still_open_whole():
    saved = Path(__file__).parents[2] / "fixtures" / "aggregator_state_v1_teams.zip"
    with headrace.sample_stream(SPREAD, **MIXED, resume_from=saved, num_workers=0) as stream:
        assert whole_teams(stream, 1)["replayed"]


@pytest.mark.slow
def test_a_team_stays_whole_through_a_tree(ray_cluster, tmp_path):
    check_delivered_dropped_and_replayed_whole(tmp_path, num_workers=2, num_aggregation_workers=1, max_policy_lag=1)


def test_a_team_that_is_in_a_batch_twice_gets_two_places():
    with RolloutWorker(SPREAD, None, 2, 4, 0, **TEAMS) as worker:
        batch = worker.sample()
    once, twice = batch.teams(), MultiAgentBatch.concat_samples([batch, batch]).teams()
    assert_same(twice["obs"], once["obs"].repeat(2, axis=1))


def test_minibatches_hold_whole_teams():
    options = {name: MIXED[name] for name in ("policies", "policy_mapping_fn", *TEAMS)}
    with RolloutWorker(SPREAD, None, 4, 3, 0, **options) as worker:
        views = [part.teams() for part in worker.sample().minibatches(2, 0)]
    assert [(view["valid"].shape, view["valid"].all()) for view in views] == [((3, 2, 3), True)] * 2


def test_agents_with_other_spaces_are_lined_up_apart_and_on_the_same_teams():
    options = {"policies": ["adversary", "agent"], "policy_mapping_fn": lambda agent: agent.split("_")[0]}
    with RolloutWorker(simple_adversary.parallel_env, None, 2, 4, **options, **TEAMS) as worker:
        batch = worker.sample()
    with pytest.raises(BatchError, match="differ in 'obs'"):
        batch.teams()
    good, bad = batch.teams(["agent_1", "agent_0"]), batch.teams(["adversary_0", "absent"])
    assert (good["obs"].shape, bad["obs"].shape) == ((4, 2, 2, 10), (4, 2, 2, 8))
    assert bad["valid"].all(axis=(0, 1)).tolist() == [True, False]
    assert (good["state"][..., 8:] == good["obs"][:, :, ::-1].reshape(4, 2, 20)).all()
    assert_same([good["team"], good["state"]], [bad["team"], bad["state"]])


def test_nested_observations_are_lined_up_and_a_gap_allows_every_action():
    with RolloutWorker(tictactoe_v3.env, None, 2, 20, 0, keep_agents_together=True) as worker:
        view = worker.sample().teams()
    assert view["obs"]["observation"].shape == (20, 2, 2, 3, 3, 2)
    assert not view["valid"].all() and view["action_mask"][~view["valid"]].all()


@pytest.mark.parametrize(
    ("options", "sample", "agents", "message"),
    [
        ({}, {}, None, "keep_agents_together=True"),
        (TEAMS, {"num_episodes": 1}, None, "whole unrolls"),
        (TEAMS, {}, "host", "list of agents"),
        (TEAMS, {}, ["host", "host"], "twice"),
        (TEAMS, {}, ["hots"], "None of the agents"),
    ],
)
def test_a_batch_that_cannot_be_lined_up_says_why(options, sample, agents, message):
    with RolloutWorker(lambda: Comers(STAYS), Varied, **options) as worker, pytest.raises(BatchError, match=message):
        worker.sample(**sample).teams(agents)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (tictactoe_v3.env, {"include_state": True}, r"needs an env with a state\(\) method"),
        ("CartPole-v1", {"include_state": True}, "include_state=True is for PettingZoo"),
        ("CartPole-v1", {"keep_agents_together": True}, "keep_agents_together=True is for PettingZoo"),
        ("CartPole-v1", {"deliver_frozen": False}, "deliver_frozen=False is for PettingZoo"),
        (SPREAD, {"deliver_frozen": False, "policies_to_train": []}, "no step could ever be delivered"),
    ],
)
def test_an_option_that_cannot_work_is_refused_before_any_worker_starts(env, options, message):
    with pytest.raises(OptionError, match=message):
        headrace.sample_stream(env, **options)


def test_an_extra_may_be_named_state_only_without_include_state():
    class Telling(Varied):
        def compute_actions(self, obs, state, **options):
            return super().compute_actions(obs, state, **options)[0], state + 1, {"state": state}

    with RolloutWorker(lambda: Comers(STAYS), Telling) as worker:
        assert all(row["state"] == row["t"] for row in rows_of(worker.sample()))
    with (
        RolloutWorker(lambda: Comers(STAYS), Telling, include_state=True) as worker,
        pytest.raises(BatchError, match="'state'"),
    ):
        worker.sample()


@pytest.mark.parametrize("shared", [True, False])
def test_a_shared_strategy_fields_one_snapshot_for_a_whole_team(shared):
    def mapping(agent):
        return StrategySpec("blue" if agent in ("host", "guest") else "red", ["0", "1", "2"], shared=shared)

    played = defaultdict(set)
    policies = {str(action): constant(action) for action in range(3)}
    with RolloutWorker(lambda: Comers(STAYS), None, 2, seed=0, policies=policies, policy_mapping_fn=mapping) as worker:
        for row in rows_of(worker.sample(num_episodes=30)):
            played[row["eps_id"], mapping(row["agent_id"]).id].add(row["policy"])
    assert all(len(ids) == 1 for ids in played.values()) == shared
    assert any(played[eps_id, "red"] != played[eps_id, "blue"] for eps_id, _ in played)


def test_a_shared_draw_is_held_to_each_agents_spaces():
    class Unlike(Comers):
        def action_space(self, agent):
            return Discrete({"a": 2, "b": 50}[agent])

    mix = StrategySpec("team", ["p"], shared=True)
    with pytest.raises(OptionError, match="spaces differ"):
        headrace.sample_stream(
            lambda: Unlike({"a": [0], "b": [0]}), headrace.MLPPolicy, policies=["p"], policy_mapping_fn=lambda a: mix
        )
