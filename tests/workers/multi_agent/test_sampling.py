"""Multi-agent sampling in one process. The envs log what really happened, and the batches are held against that."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.classic import tictactoe_v3

import headrace
from headrace import HeadraceError, MLPPolicy, MultiAgentBatch, PolicySpec, RandomPolicy, RolloutWorker, StrategySpec
from headrace.connectors import NormalizeObservations, PreviousActionAndReward, StackFrames
from headrace.policies.storage.spill_file import SpillFile
from headrace.testing import CountingPolicy
from tests.workers.multi_agent.support import (
    SMALL,
    STAYS,
    Comers,
    Turns,
    Varied,
    actions_by_policy,
    against,
    check_against_log,
    constant,
    duel,
    mlp,
    rows_of,
)


def worker_with_two_policies(env, num_envs, length):
    return RolloutWorker(
        env,
        num_envs=num_envs,
        rollout_fragment_length=length,
        seed=0,
        policies={"p": PolicySpec(Varied, config={"action": 100}), "q": PolicySpec(Varied, config={"action": 200})},
        policy_mapping_fn=lambda agent: StrategySpec("either", ["p", "q"]),
    )


@settings(max_examples=25)
@given(st.lists(st.sets(st.integers(0, 5), min_size=1), max_size=3), st.integers(1, 3), st.integers(1, 9))
def test_every_step_of_agents_that_come_and_go_arrives_once_with_its_successor_and_state(others, num_envs, length):
    log, stays = {}, {"host": range(6)} | dict(zip(["quiet", "b", "longer name"], others, strict=False))
    with worker_with_two_policies(lambda: Comers(stays, log), num_envs, length) as worker:
        check_against_log([worker.sample() for _ in range(5)], log)


@settings(max_examples=25)
@given(st.text("abc", min_size=1, max_size=8), st.integers(1, 3), st.integers(1, 9))
def test_in_turn_based_games_all_reward_since_an_agents_last_action_goes_to_that_action(order, num_envs, length):
    log = {}
    with worker_with_two_policies(lambda: Turns(order, log), num_envs, length) as worker:
        check_against_log([worker.sample() for _ in range(5)], log)


def test_an_agent_that_leaves_without_a_flag_is_truncated():
    with RolloutWorker(lambda: Comers(STAYS), Varied, rollout_fragment_length=7) as worker:
        ends = {
            (r["agent_id"], r["terminateds"]) for r in rows_of(worker.sample()) if r["terminateds"] | r["truncateds"]
        }
    assert ends == {("host", True), ("guest", True), ("ghost", True), ("quiet", False)}


def test_a_turn_based_agent_that_vanishes_keeps_its_last_step():
    class Vanishing(Turns):
        def select(self, agent):
            if self.terminations[agent] and agent == "b":
                self.agents.remove("b")
                agent = "a"
            super().select(agent)

    with RolloutWorker(lambda: Vanishing("abaa"), Varied) as worker:
        rows = [row for row in rows_of(worker.sample(num_episodes=2)) if row["agent_id"] == "b"]
    assert [row["truncateds"] for row in rows] == [True, True]


def test_padding_stands_at_the_end_and_is_inert():
    with RolloutWorker(lambda: Comers(STAYS), Varied, rollout_fragment_length=7) as worker:
        batch = worker.sample()
    view = batch.unrolls()["default_policy"]
    assert dict(zip(view["agent_id"][:, 0], view["valid"].sum(axis=1), strict=True)) == {
        agent: len(ticks) for agent, ticks in STAYS.items()
    }
    padding = ~view["valid"]
    assert not (
        view["rewards"][padding].any() or view["terminateds"][padding].any() or view["truncateds"][padding].any()
    )
    assert (view["eps_id"][padding] == -1).all()
    assert (batch.count, batch["default_policy"].count) == (17, 28)


def test_a_compressed_batch_comes_back_the_same_and_is_counted_without_decompression():
    with RolloutWorker(lambda: Comers(STAYS), Varied, num_envs=1, rollout_fragment_length=1200) as worker:
        batch = worker.sample()
    packed = batch.copy().compress()
    assert packed.count == batch.count and packed.nbytes < batch.nbytes / 2
    np.testing.assert_equal(packed.decompress_if_needed().unrolls(), batch.unrolls())
    assert MultiAgentBatch.concat_samples([batch, packed]).count == 2 * batch.count


@pytest.mark.parametrize("policy", [RandomPolicy, MLPPolicy])
def test_tic_tac_toe_is_played_by_its_masks_and_the_loser_hears_of_it(policy):
    with RolloutWorker(tictactoe_v3.env, policy, num_envs=2, seed=0) as worker:
        steps = worker.sample(num_episodes=20)["default_policy"]
    assert steps["action_mask"][np.arange(steps.count), steps["actions"]].all()
    assert (steps["action_mask"] == steps["obs"]["action_mask"]).all()
    ends = steps["terminateds"]
    assert not steps["rewards"][~ends].any()
    assert {tuple(sorted(pair)) for pair in steps["rewards"][ends].reshape(20, 2)} - {(0, 0)} == {(-1, 1)}


def test_a_mask_that_is_sometimes_missing_allows_everything():
    class Masking(Comers):
        def step(self, actions):
            *rest, infos = super().step(actions)
            return *rest, {agent: {"action_mask": np.arange(1000) == 7} if self.tick % 2 else {} for agent in infos}

    with RolloutWorker(lambda: Masking({"a": range(4)}), rollout_fragment_length=8) as worker:
        steps = worker.sample()["default_policy"]
    assert steps["action_mask"].sum(axis=1).tolist() == [1000, 1] * 4
    assert (steps["actions"][1::2] == 7).all()


def test_actions_are_clipped_for_the_env_and_kept_in_the_batch():
    class Narrow(Comers):
        def action_space(self, agent):
            return Box(0, 5, (), np.int64)

    log = {}
    with RolloutWorker(lambda: Narrow(STAYS, log), CountingPolicy(config={"action": 9})) as worker:
        assert (worker.sample()["default_policy"]["actions"] == 9).all()
    assert {int(action) for action, *_ in log.values()} == {5}


def test_num_episodes_gives_that_many_whole_episodes_agent_after_agent():
    log = {}
    with worker_with_two_policies(lambda: Comers(STAYS, log), 3, 4) as worker:
        worker.sample()
        rows = list(rows_of(worker.sample(num_episodes=5)))
    ticks = defaultdict(list)
    for row in rows:
        ticks[row["eps_id"], row["agent_id"]].append(row["obs"][2])
        assert tuple(row["next_obs"]) == log[tuple(row["obs"])][2]
    assert len(ticks) == 5 * len(STAYS)
    assert all(played == list(STAYS[agent]) for (_, agent), played in ticks.items())


def test_num_timesteps_counts_valid_steps():
    with RolloutWorker(lambda: Comers(STAYS), Varied, rollout_fragment_length=7) as worker:
        assert worker.sample(num_timesteps=35).count == 3 * 17


def test_a_30_70_mix_draws_one_opponent_an_episode_in_about_those_shares():
    mix = StrategySpec("opponents", ["rock", "paper"], [0.3, 0.7])
    policies = {"main": constant(2), "rock": constant(0), "paper": constant(1)}
    played = defaultdict(set)
    with duel(policies=policies, policy_mapping_fn=against(mix), num_envs_per_worker=4, rollout_fragment_length=3) as s:
        while len(played) < 500:
            for row in rows_of(s.next_batch()):
                move = row["next_obs"] if row["policy"] == "main" else row["actions"]
                played[row["eps_id"]].add(int(move))
                assert row["policy"] in ("main", ["rock", "paper"][move])
    assert all(len(moves) == 1 for moves in played.values())
    assert np.mean([moves == {0} for moves in played.values()]) == pytest.approx(0.3, abs=0.06)


def test_a_mapping_function_may_take_the_episode():
    def by_episode(agent, eps_id):
        return "ab"[eps_id % 2]

    with duel(policies={"a": constant(0), "b": constant(1)}, policy_mapping_fn=by_episode) as stream:
        rows = list(rows_of(stream.next_batch()))
    assert {(row["policy"], row["eps_id"] % 2) for row in rows} == {("a", 0), ("b", 1)}


def as_policy_map():
    league = headrace.PolicyMap(capacity=1)
    league["player_0"], league["player_1"] = mlp(1), mlp(2)
    return league


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"policies": {"player_0": mlp(1), "player_1": mlp(2)}},
        lambda: {"policies": {"player_0": constant(1), "player_1": constant(2)}},
        lambda: {"policies": {"player_0": CountingPolicy, "player_1": lambda *_: constant(2)}},
        lambda: {
            "policies": {"player_0": None, "player_1": PolicySpec(config={"action": 2})},
            "policy": CountingPolicy,
        },
        lambda: {"policies": as_policy_map()},
    ],
    ids=["instances with a spec", "instances without", "class and factory", "specs and a default class", "PolicyMap"],
)
@pytest.mark.parametrize("to_train", [None, ["player_0"]])
def test_policies_may_be_given_in_any_form(make, to_train):
    with duel(**make(), policy_config={"action": 1}, policies_to_train=to_train, **SMALL) as stream:
        assert actions_by_policy(stream) == {"player_0": {1}, "player_1": {2}}
        assert list(stream.workers.local_worker().get_weights()) == (to_train or ["player_0", "player_1"])


@pytest.mark.parametrize("make", [constant, mlp])
def test_a_snapshot_stays_as_it_was_when_the_live_weights_change_in_place(make):
    main = make(0)
    with duel(policies={"main": main}, policy_map_capacity=1, broadcast_interval=1, **SMALL) as stream:
        stream.workers.add_policy("old", main, policy_mapping_fn=against("old"))
        if make is mlp:
            main.get_weights(copy=False)["b0"][1] = 200
        else:
            main.action = 1
        stream.broadcast_new_weights()
        actions_by_policy(stream, 2)
        assert actions_by_policy(stream) == {"main": {1}, "old": {0}}
        evaluated = stream.workers.local_worker().sample(num_episodes=2)
    assert {key: set(part["actions"]) for key, part in evaluated.items()} == {"main": {1}, "old": {0}}


def test_a_second_policy_does_not_change_who_plays_until_the_mapping_does():
    with duel(policy=constant(1), **SMALL) as stream:
        stream.workers.add_policy("new", constant(2))
        assert actions_by_policy(stream) == {"default_policy": {1}}
        stream.workers.set_policy_mapping_fn(lambda agent: "new")
        actions_by_policy(stream, 1)
        assert actions_by_policy(stream) == {"new": {2}}
        assert list(stream.workers.local_worker().sample()) == ["new"]


def test_a_policy_added_for_training_gets_the_broadcasts():
    rival = constant(0)
    with duel(policies={"main": constant(1)}, **SMALL) as stream:
        stream.workers.add_policy("rival", rival, train=True, policy_mapping_fn=against("rival"))
        rival.action = 2
        stream.broadcast_new_weights()
        assert actions_by_policy(stream) == {"main": {1}, "rival": {2}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy_id": "main"}, "already"),
        ({"policy_id": "../x"}, "not allowed"),
        ({"policy": object()}, "must be a policy"),
        ({"policy_mapping_fn": against("typo")}, "typo"),
        ({"policy_mapping_fn": against(StrategySpec("s", ["new", "typo"], [1, 0]))}, "typo"),
        ({"policy_mapping_fn": "new"}, "callable"),
    ],
)
def test_a_refused_add_policy_changes_nothing(arguments, message):
    with duel(policies={"main": constant(1)}, **SMALL) as stream:
        with pytest.raises(HeadraceError, match=message):
            stream.workers.add_policy(**{"policy_id": "new", "policy": constant(0)} | arguments)
        assert stream.workers.local_worker().policy_ids == ["main"]
        assert actions_by_policy(stream) == {"main": {1}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": ["a", "b"]}, "no policy_mapping_fn"),
        ({"policies": ["a"], "policy_mapping_fn": lambda agent: "b"}, "policy_mapping_fn gives agent 'player_0'"),
        ({"policies": ["a"], "policies_to_train": ["b"]}, "policies_to_train"),
        ({"policies": ["a"], "policy": constant(0)}, "default class"),
    ],
)
def test_a_league_that_cannot_play_is_refused_at_the_start(options, message):
    with pytest.raises(HeadraceError, match=message):
        duel(**options)


def test_agents_with_different_spaces_get_policies_built_for_them_and_cannot_share_one():
    class Unlike(Comers):
        def action_space(self, agent):
            return Discrete({"a": 2, "b": 50}[agent])

    def env():
        return Unlike({"a": range(3), "b": range(3)})

    with headrace.sample_stream(env, MLPPolicy, policies=["a", "b"], num_workers=0, seed=0) as stream:
        assert stream.workers.local_worker().get_policy("b").action_space == Discrete(50)
        assert actions_by_policy(stream, 1)["a"] == {0, 1}
    with pytest.raises(HeadraceError, match="spaces differ"):
        headrace.sample_stream(env, MLPPolicy, num_workers=0)


def test_training_one_of_100_policies_with_capacity_2_loads_nothing_from_disk(monkeypatch):
    with headrace.PolicyMap(capacity=2) as league:
        for policy_id in ["main", *map(str, range(99))]:
            league[policy_id] = mlp(0)
        options = {"policies": league, "policies_to_train": ["main"], "policy_mapping_fn": against("7")}
        with duel(**options, policy_map_capacity=2, **SMALL) as stream:
            stream.next_batch()
            reads, read = [], SpillFile.read
            monkeypatch.setattr(SpillFile, "read", lambda *given: reads.append(given) or read(*given))
            for action in (1, 2):
                league["main"].set_weights(mlp(action).get_weights())
                stream.broadcast_new_weights()
                assert actions_by_policy(stream) == {"main": {action}, "7": {0}}
                assert stream.stats()["weights_version"] >= action
                assert len(stream.workers.local_worker().policy_ids) == len(list(league)) == 100
            assert not reads
            stream.workers.local_worker().get_policy("3")
            assert len(reads) == 1
        assert league.stats()["pinned"] == 0


def test_opponents_beyond_capacity_come_back_from_disk_as_they_were():
    policies = {"main": mlp(0)} | {str(index): mlp(index % 3) for index in range(9)}
    mix = against(StrategySpec("all", list("012345678")))
    with duel(policies=policies, policies_to_train=["main"], policy_mapping_fn=mix, policy_map_capacity=2) as stream:
        assert actions_by_policy(stream, 2) == {"main": {0}} | {str(index): {index % 3} for index in range(9)}
        assert stream.workers.as_fleet().inline_worker()._policies.policy_map.stats()["in_memory"] == 2


def test_a_broadcast_sends_only_the_policies_that_changed():
    loads = Counter()

    class Watched(CountingPolicy):
        def __init__(self, observation_space, action_space, config):
            super().__init__()
            self.name = config["policy_id"]

        def set_weights(self, weights):
            super().set_weights(weights)
            loads[self.name] += 1

    with duel(policy=Watched, policies=["player_0", "player_1"], broadcast_interval=99, **SMALL) as stream:
        stream.next_batch()
        loads.clear()
        stream.workers.local_worker().get_policy("player_1").action = 2
        stream.broadcast_new_weights()
        batch = stream.next_batch()
    assert loads == {"player_1": 1}
    assert all((part["weights_version"] == 1).all() for part in batch.values())


def test_sizes_shares_and_statistics_count_valid_steps():
    options = {"rollout_fragment_length": 7, "train_batch_size": 40, "replay_buffer_num_slots": 10}
    with headrace.sample_stream(lambda: Comers(STAYS), Varied, num_workers=0, replay_proportion=1, **options) as stream:
        batches = [stream.next_batch() for _ in range(30)]
        stats = stream.stats()
    assert all(40 <= batch.count < 47 for batch in batches)
    replayed = [row["replayed"] for batch in batches for row in rows_of(batch)]
    assert (stats["num_steps_replayed"], stats["num_steps_delivered"]) == (sum(replayed), replayed.count(False))
    assert np.mean(replayed[200:]) == pytest.approx(0.5, abs=0.02)
    assert stats["num_steps_sampled"] == stats["num_steps_delivered"] + stats["num_steps_buffered"]
    whole = sum(10 * (tick + 1) + number for number, ticks in enumerate(STAYS.values()) for tick in ticks)
    on_joining = (10 * 2 + 1) + (10 * 4 + 3)  # The guest's and the ghost's, which no row holds.
    assert stats["episode_return_mean"] == whole + on_joining


def test_the_lag_bound_drops_stale_steps_of_trained_policies_only():
    options = {"policies": {"main": constant(0), "old": constant(1)}, "policies_to_train": ["main"]}
    with duel(**options, policy_mapping_fn=against("old"), num_envs_per_worker=8, max_policy_lag=0, **SMALL) as stream:
        lags = defaultdict(set)
        for version in range(12):
            for row in rows_of(stream.next_batch()):
                lags[row["policy"]].add(version - row["weights_version"])
            stream.broadcast_new_weights()
        assert stream.stats()["num_steps_dropped"] > 0 == stream.stats()["policy_lag_max"]
    assert lags["main"] == {0} and max(lags["old"]) > 0


@pytest.mark.parametrize("env", [lambda: Comers(STAYS), lambda: Turns("abbab")], ids=["parallel", "turns"])
def test_each_agent_has_its_own_frames_and_previous_action_and_reward(env):
    config = {"connectors": [PreviousActionAndReward(), StackFrames(2)]}
    with RolloutWorker(env, Varied2D, num_envs=2, rollout_fragment_length=3, policy_config=config) as worker:
        rows = [row for _ in range(6) for row in rows_of(worker.sample())]
    for row in rows:
        (older, newer), (again, after) = row["obs"], row["next_obs"]
        assert (again == newer).all()
        assert (after[4:-1].argmax(), after[-1], after[3]) == (row["actions"], row["rewards"], newer[3])
        assert ((older == newer).all() and not newer[4:].any()) == (row["t"] == 0)
    following = {(row["eps_id"], row["agent_id"], row["next_obs"].tobytes()) for row in rows}
    assert all((row["eps_id"], row["agent_id"], row["obs"].tobytes()) in following for row in rows if row["t"])


class Varied2D(CountingPolicy):
    def compute_actions(self, obs, state, **options):
        return obs[:, -1, 2:4].sum(axis=1).astype(int) + 1, state + 1, {}


def test_only_trained_policies_normalisers_learn_and_not_in_evaluation():
    def count(policy):
        return policy.connectors.get_state()[0]["count"]

    spec = PolicySpec(MLPPolicy, config={"connectors": [NormalizeObservations()]})
    options = {"policies": {"a": spec, "b": spec}, "policies_to_train": ["a"], "rollout_fragment_length": 4}
    with headrace.WorkerSet(lambda: Comers({"a": range(5), "b": range(5)}), num_workers=0, **options) as workers:
        local, worker = workers.local_worker(), workers.as_fleet().inline_worker()
        with headrace.SimpleAggregator(workers, train_batch_size=8, rollout_fragment_length=4) as stream:
            stream.next_batch()
        assert count(local.get_policy("a")) == count(worker.get_policy("a")) == 5
        worker.sample(explore=False)
        assert (count(worker.get_policy("a")), count(worker.get_policy("b"))) == (5, 0)


def test_info_comes_as_from_a_vector_env():
    class Curious(CountingPolicy):
        def compute_actions(self, obs, state, *, explore, action_mask, info):
            ticks = np.where(info["_tick"], info["tick"], -1) if info else np.full(len(obs), -1)
            return ticks * 0, state, {"tick": ticks}

    with RolloutWorker(lambda: Comers(STAYS), Curious, num_envs=2, rollout_fragment_length=10) as worker:
        assert all(row["tick"] == (row["obs"][2] or -1) for row in rows_of(worker.sample()))


def test_a_mapping_function_with_other_arguments_is_named():
    with pytest.raises(TypeError, match=r"policy_mapping_fn must take .* not \(agent_id, episode, worker\)"):
        RolloutWorker(lambda: Comers(STAYS), policy_mapping_fn=lambda agent_id, episode, worker: "default_policy")
