"""`batch_mode="episodes"` and `group_size` for PettingZoo envs."""

from collections import Counter, defaultdict
from functools import partial
from itertools import count, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpe2.simple_spread import simple_spread
from pettingzoo.classic import rps_v2, tictactoe_v3

import headrace
from headrace import BatchError, MultiAgentBatch, RolloutWorker, StrategySpec, WorkerError
from headrace.core import limits, nest
from headrace.core.codec.items import NEVER_STALE
from headrace.core.interfaces import Allowance
from headrace.testing import CountingPolicy
from tests.support import assert_same, balanced, read_until
from tests.workers.multi_agent.support import STAYS, Comers, Turns, Varied, against, constant, duel, rows_of

EPISODES = {"batch_mode": "episodes", "seed": 0}
PAIR = {"a": range(6), "b": range(6)}


def sequences_of(batch):
    """Each as a dict of its columns."""
    for policy_id, part in batch.items():
        assert part.unroll_length is None and part["valid"].all()
        columns = {**part, "next_obs": part.next_obs()}
        for start, stop in pairwise(part.offsets):
            yield {"policy": policy_id} | nest.take(columns, slice(start, stop))


def assert_whole(batch):
    for steps in sequences_of(batch):
        length = len(steps["t"])
        assert steps["t"].tolist() == list(range(length))
        assert np.flatnonzero(steps["terminateds"] | steps["truncateds"]).tolist() == [length - 1]
        assert all(len(set(steps[name].tolist())) == 1 for name in ("eps_id", "agent_id", "group"))


def seeing_seeds(make, seeds):
    def made():
        env = make()
        reset = env.reset

        def noting(seed=None, options=None):
            seeds.append(seed)
            return reset(seed=seed, options=options)

        env.reset = noting
        return env

    return made


def plain_loop(env, seed, actions):
    """By agent: what it saw before each action and at the end, and the reward for each action."""
    seen, rewards = defaultdict(list), defaultdict(list)
    actions = {agent: iter(own) for agent, own in actions.items()}
    if hasattr(env, "agent_iter"):
        env.reset(seed=seed)
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            if seen[agent]:
                rewards[agent].append(reward)
            seen[agent].append(nest.copy(obs))
            env.step(None if terminated or truncated else next(actions[agent]))
        return seen, rewards
    for agent, obs in env.reset(seed=seed)[0].items():
        seen[agent].append(nest.copy(obs))
    while env.agents:
        obs, paid, *_ = env.step({agent: next(actions[agent]) for agent in env.agents})
        for agent in obs:
            seen[agent].append(nest.copy(obs[agent]))
            rewards[agent].append(paid[agent])
    return seen, rewards


@pytest.mark.parametrize(
    "make",
    [tictactoe_v3.env, partial(rps_v2.parallel_env, max_cycles=7), partial(simple_spread.parallel_env, max_cycles=7)],
    ids=["tictactoe", "rps", "spread"],
)
def test_whole_episodes_are_what_a_plain_loop_sees(make):
    seeds = []
    with RolloutWorker(seeing_seeds(make, seeds), None, 3, 4, group_size=2, **EPISODES) as worker:
        batch = worker.sample(num_episodes=8)
    assert_whole(batch)
    episodes = defaultdict(dict)
    for steps in sequences_of(batch):
        episodes[steps["eps_id"][0]][steps["agent_id"][0]] = steps
    assert seeds[::2] == seeds[1::2] and len(set(seeds)) == 4
    for seed, (_, agents) in zip(seeds, sorted(episodes.items()), strict=True):
        seen, rewards = plain_loop(make(), seed, {agent: steps["actions"] for agent, steps in agents.items()})
        assert agents.keys() == seen.keys()
        for agent, steps in agents.items():
            assert_same(steps["obs"], nest.stack(seen[agent][:-1]))
            assert_same(steps["next_obs"], nest.stack(seen[agent][1:]))
            assert_same(steps["rewards"], np.array(rewards[agent], np.float32))


@settings(max_examples=30)
@given(
    st.sampled_from([partial(Comers, STAYS), partial(Turns, "abab"), partial(Turns, "abbcaca")]),
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_step_comes_once_in_whole_groups_with_their_results(make, num_envs, length, group_size, in_teams):
    log, told, groups = {}, {}, Counter()
    options = {"group_size": group_size, "keep_agents_together": in_teams, "include_state": True} | EPISODES
    options |= {"policies": ["p", "q"], "policy_mapping_fn": lambda agent: StrategySpec("either", ["p", "q"])}
    names = count(1)

    def named():  # Otherwise it would take its name from a seed, which a group shares.
        env = make(log)
        env.name = next(names)
        return env

    with RolloutWorker(named, Varied, num_envs, length, **options) as worker:
        producer = worker.as_producer()
        while (now := producer.under_way()).num_begun < 4 or now.num_open:
            (produced,) = producer.produce(Allowance(may_begin=4 - now.num_begun))
            assert_whole(produced.batch)
            rows = list(rows_of(produced.batch))
            for row in rows:
                assert tuple(row["obs"]) not in told and row["state_in"] == row["t"]
                assert tuple(row["state"]) == tuple(row["obs"][:3])
                ends = row["terminateds"] or row["truncateds"]
                told[tuple(row["obs"])] = row["actions"], row["rewards"], tuple(row["next_obs"]), ends
            results = {episode.eps_id: episode.length for episode in produced.episodes.as_objects()}
            assert results == Counter(row["eps_id"] for row in rows)
            sizes = Counter({row["eps_id"]: row["group"] for row in rows}.values())
            assert set(sizes.values()) <= {group_size}
            groups += sizes
    assert told == log and len(groups) == 4


def test_an_agent_that_comes_back_has_a_sequence_for_each_life_and_one_place_in_its_team():
    with RolloutWorker(partial(Comers, STAYS), Varied, 2, 3, keep_agents_together=True, **EPISODES) as worker:
        batch = worker.sample(num_episodes=2)
    lives = [steps["obs"][:, 2].tolist() for steps in sequences_of(batch) if steps["agent_id"][0] == "ghost"]
    assert lives == [[0, 1], [4, 5]] * 2
    assert not batch["default_policy"].initial_state.any()
    for copies in (1, 2):  # Replay may put an episode into a batch twice.
        view = MultiAgentBatch.concat_samples([batch] * copies).teams(list(STAYS))
        assert view["valid"].shape == (7, 2 * copies, 4)
        for place, ticks in enumerate(STAYS.values()):
            assert ([tick in ticks for tick in range(7)] == view["valid"][:, :, place].T).all()
        assert (view["obs"][..., 2] == np.arange(7)[:, None, None])[view["valid"]].all()


def test_a_turn_based_episode_is_lined_up_by_rounds():
    with RolloutWorker(partial(Turns, "ababa"), Varied, 1, 2, keep_agents_together=True, **EPISODES) as worker:
        view = worker.sample().teams()
    assert np.where(view["valid"], view["obs"][..., 2], -1)[:, 0].tolist() == [[0, 1], [2, 3], [4, -1]]


def test_an_env_that_may_not_begin_is_left_alone_and_the_envs_take_turns():
    envs = []

    def make():
        envs.append(Comers(PAIR))
        return envs[-1]

    with RolloutWorker(make, Varied, 3, 10, **EPISODES) as worker:
        producer = worker.as_producer()
        for begun in ([0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [2, 1, 1]):
            assert not producer.produce(Allowance(may_begin=0))[0].batch
            assert [env.episode + 1 for env in envs] == begun
            assert producer.produce(Allowance(may_begin=1))[0].batch.count == 12


@pytest.mark.parametrize(("trained", "oldest"), [(["a"], 3), (["b"], 4), ([], NEVER_STALE)])
def test_only_trained_policies_versions_count_while_an_episode_is_under_way(trained, oldest):
    options = {"policies": ["a", "b"], "policies_to_train": trained} | EPISODES
    with RolloutWorker(partial(Turns, "ababab"), Varied, 1, 1, **options) as worker:
        producer = worker.as_producer()
        for version in (3, 4, 5):
            worker.set_weights({}, version)
            producer.produce(Allowance(may_begin=1))
        assert producer.under_way()[:2] == (1, 1) and producer.under_way().oldest == oldest


@pytest.mark.parametrize(
    ("limit", "value", "message"), [("EPISODE_STEPS", 50, "50 steps"), ("HELD_BYTES", 9**5, "GiB")]
)
def test_an_episode_that_never_ends_meets_a_limit(monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    endless = partial(Comers, {"a": range(10**9), "b": range(10**9)})
    with RolloutWorker(endless, Varied, 1, 10, **EPISODES) as worker, pytest.raises(WorkerError, match=message):
        worker.sample()


def test_an_extra_may_not_be_named_group():
    class Grouping(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            return *super().compute_actions(obs, state)[:2], {"group": state}

    with RolloutWorker(partial(Comers, PAIR), Grouping, **EPISODES) as worker, pytest.raises(BatchError, match="group"):
        worker.sample()


def league(**options):
    """Its three envs play groups of two, so that some group is always partly over when a batch is taken."""
    return duel(
        policies={"main": constant(0), "old": constant(1), "new": constant(2)},
        policies_to_train=["main"],
        **{"policy_mapping_fn": against("old"), "num_envs_per_worker": 3, "group_size": 2} | EPISODES | options,
        rollout_fragment_length=3,
        train_batch_size=10,
    )


def steps_by_group(batches):
    """For each batch and group, the rows of each policy."""
    found = defaultdict(Counter)
    for index, batch in enumerate(batches):
        assert_whole(batch)
        for row in rows_of(batch):
            found[index, row["group"]][row["policy"]] += 1
    return [dict(counts) for counts in found.values()]


def test_removing_a_policy_drops_the_groups_that_it_plays_in_whole():
    with league() as stream:
        stream.next_batch()
        stream.workers.remove_policy("old", policy_mapping_fn=against("new"))
        groups = steps_by_group([stream.next_batch() for _ in range(4)])
        stats = balanced(stream)
        opponents = Counter(episode.agents["player_1"].policy_id for episode in stream.pop_episodes())
    assert groups == [{"main": 10, "new": 10}] * 4
    assert stats["num_steps_dropped"] == 40 and opponents["old"] == 6


def test_removing_an_opponent_whose_steps_are_left_out_drops_nothing():
    with league(deliver_frozen=False) as stream:
        stream.next_batch()
        stream.workers.remove_policy("old", policy_mapping_fn=against("new"))
        assert steps_by_group([stream.next_batch() for _ in range(4)]) == [{"main": 10}] * 4
        assert balanced(stream)["num_steps_dropped"] == 0


@pytest.mark.parametrize("bound", [None, 0])
@pytest.mark.parametrize("deliver_frozen", [True, False])
def test_freezing_and_unfreezing_in_mid_episode_tears_nothing(deliver_frozen, bound):
    with league(deliver_frozen=deliver_frozen, max_policy_lag=bound, broadcast_interval=1) as stream:
        for trained in (["main"], ["main", "old"], ["old"], ["main"], ["old"]):
            stream.workers.set_policies_to_train(trained)
            groups = steps_by_group([stream.next_batch() for _ in range(5)])
            assert all(set(group.values()) == {10} for group in groups)
            assert groups[-1].keys() == ({"main", "old"} if deliver_frozen else set(trained))
            balanced(stream)


@pytest.mark.slow
def test_whole_groups_are_replayed_recorded_and_resumed(tmp_path):
    options = {"replay_proportion": 1.0, "replay_buffer_num_slots": 20, "keep_agents_together": True}
    with league(output=tmp_path / "rows", **options) as stream:
        before = read_until(stream, lambda got: sum(batch["main"]["replayed"].any() for batch in got) > 2)
        stream.save(tmp_path / "state")
        sampled = stream.stats()["num_steps_sampled"]
    with league(resume_from=tmp_path / "state", **options) as stream:
        after = read_until(stream, lambda got: len(got) > 3)
    assert all(group["main"] == group["old"] and not group["main"] % 10 for group in steps_by_group(before + after))
    assert all(batch.teams()["valid"].all() for batch in before + after)
    known = {row["group"] for batch in before for row in rows_of(batch)}
    resumed = {(row["group"] in known, row["replayed"]) for batch in after for row in rows_of(batch)}
    assert (True, True) in resumed and (True, False) not in resumed
    assert sum(batch.count for batch in headrace.read_recording(tmp_path / "rows")) == sampled


@pytest.mark.slow
def test_whole_groups_come_through_central_inference_and_a_tree_under_a_lag_bound(ray_cluster):
    options = {"inference": "central", "num_workers": 1, "num_aggregation_workers": 1}
    with league(max_policy_lag=1, broadcast_interval=1, **options) as stream:
        for _ in range(10):
            batch = stream.next_batch(timeout=120)
            assert all(group == {"main": 10, "old": 10} for group in steps_by_group([batch]))
            assert batch["main"]["weights_version"].min() >= stream.stats()["weights_version"] - 1
        assert balanced(stream)["num_steps_dropped"] == 0


def uneven(kind, begun):
    """One episode in five is ten times as long. `begun` gets whether each one is."""

    class Uneven(kind):
        def reset(self, seed=None, options=None):
            begun.append(np.random.default_rng(seed).random() < 0.2)
            rounds = 20 if begun[-1] else 2
            self.order, self.stays = "ab" * rounds, dict.fromkeys("ab", range(rounds))
            return super().reset(seed, options)

    return partial(Uneven, "ab" if kind is Turns else PAIR)


@pytest.mark.parametrize("bound", [0, 1, 2])
@pytest.mark.parametrize("kind", [Comers, Turns])
def test_a_lag_bound_lets_long_episodes_through_as_often_as_short_ones(kind, bound):
    begun, lengths = [], Counter()
    options = {"num_workers": 0, "num_envs_per_worker": 4, "rollout_fragment_length": 5, "train_batch_size": 80}
    with headrace.sample_stream(
        uneven(kind, begun), CountingPolicy, max_policy_lag=bound, broadcast_interval=1, **options, **EPISODES
    ) as stream:
        for _ in range(50):
            steps = stream.next_batch()["default_policy"]
            assert steps["weights_version"].min() >= stream.stats()["weights_version"] - bound
            lengths.update(np.diff(steps.offsets).tolist())
        stats = balanced(stream)
    assert lengths.keys() == {2, 20} and stats["weights_version"] > 40
    assert lengths[20] / lengths.total() == pytest.approx(np.mean(begun), abs=0.03)
    assert stats["num_steps_dropped"] <= 0.03 * stats["num_steps_sampled"]
