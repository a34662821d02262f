"""`batch_mode="episodes"` and `group_size` deliver every step of an episode or none, from any single-agent env."""

import copy
from collections import Counter
from functools import partial
from itertools import islice

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace import BatchError, OptionError, OptionTypeError, RolloutWorker, SampleBatch, WorkerError, sample_stream
from headrace.core import limits
from headrace.core.interfaces import Allowance
from headrace.policies.connectors.chain import Connectors, ObservationConnector
from headrace.testing import CountingEnv, CountingPolicy
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.groups import Groups
from headrace.workers.collect.vector.pending_rows import PendingRows
from headrace.workers.envs.making import resolve
from tests.support import assert_same, balanced, parts

MODES = ["NextStep", "SameStep", "Disabled"]
KINDS = ["plain", *MODES]
"""A vector wrapper keeps its envs from being paused."""


def of_kind(kind, one=CountingEnv, count=3):
    if kind == "plain":
        return one
    return lambda: VectorWrapper(SyncVectorEnv([one] * count, autoreset_mode=kind))


def worker_of(env, policy=CountingPolicy, num_envs=3, length=4, **options):
    return RolloutWorker(env, policy, num_envs, length, **{"seed": 0, "batch_mode": "episodes"} | options)


def stream_of(env, policy=CountingPolicy, **options):
    usual = {"num_workers": 0, "num_envs_per_worker": 3, "rollout_fragment_length": 4, "train_batch_size": 40}
    return sample_stream(env, policy, **usual | {"seed": 0, "batch_mode": "episodes"} | options)


def assert_whole(batch):
    """For a counting env and policy."""
    firsts, lasts, lengths = batch.offsets[:-1], batch.offsets[1:] - 1, np.diff(batch.offsets)
    t = np.arange(batch.count) - firsts.repeat(lengths)
    assert batch.unroll_length is None
    assert batch.episode_ends().nonzero()[0].tolist() == lasts.tolist()
    assert batch["t"].tolist() == batch["obs"][:, 2].tolist() == batch["state_in"].tolist() == t.tolist()
    assert batch["rewards"].tolist() == (t + 1).tolist()
    for column in (batch["eps_id"], batch["group"], batch["obs"][:, :2]):
        assert (column == column[firsts].repeat(lengths, 0)).all()
    assert batch["group"].dtype == np.int64
    assert batch.final_obs[:, 2].tolist() == lengths.tolist()
    assert (batch.final_obs[:, :2] == batch["obs"][firsts, :2]).all()
    assert (batch.bootstrap_obs == batch.final_obs).all()
    assert batch.initial_state.tolist() == [0] * len(lengths)


def produce(worker, permits):
    """Serves a request for each, and then more until nothing is under way. Returns all rows, and the Episodes."""
    producer, produced = worker.as_producer(), []
    for may_begin in permits:
        before = producer.under_way().num_begun
        produced += producer.produce(Allowance(may_begin=may_begin))
        assert may_begin is None or producer.under_way().num_begun - before <= may_begin
    while producer.under_way().num_open:
        produced += producer.produce(Allowance(may_begin=0))
    batch = SampleBatch.concat_samples(one.batch for one in produced)
    assert len(set(batch["group"].tolist())) == producer.under_way().num_begun
    return batch, [episode for one in produced for episode in one.episodes.as_objects()]


SPARING = [1, 0, 2, 0, 0, 0, 1, 1, None, 0, 0, 3, 1, 0, 1] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_delivers_each_episode_whole_and_once_with_its_result(kind):
    with stream_of(of_kind(kind), broadcast_interval=1) as stream:
        batches = []
        for batch in islice(stream, 8):
            batches.append(batch)
            assert_whole(batch)
            results = [(one.eps_id, one.length, one.episode_return) for one in stream.pop_episodes()]
            ids, lengths = batch["eps_id"][batch.offsets[:-1]].tolist(), np.diff(batch.offsets).tolist()
            assert results == [(eps_id, n, n * (n + 1) / 2) for eps_id, n in zip(ids, lengths, strict=True)]
        balanced(stream)
    joined = SampleBatch.concat_samples(batches)
    for name in set(joined.final_obs[:, 0].tolist()):
        numbers = joined.final_obs[joined.final_obs[:, 0] == name, 1].tolist()
        assert numbers == list(range(len(numbers)))
    versions = joined["weights_version"]
    assert (versions[joined.offsets[:-1]] < versions[joined.offsets[1:] - 1]).any()


class Counted(CountingEnv):
    steps = resets = 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        return super().step(action)


def counted(envs, *arguments):
    return lambda: envs.append(Counted(*arguments)) or envs[-1]


@given(st.lists(st.sampled_from([0, 1, 2, None]), max_size=12), st.integers(1, 4), st.integers(1, 5), st.integers(1, 7))
def test_plain_envs_take_no_step_that_is_not_delivered(permits, num_envs, group_size, length):
    envs = []
    with worker_of(counted(envs), num_envs=num_envs, length=length, group_size=group_size) as worker:
        batch, episodes = produce(worker, [1, *permits])
    assert_whole(batch)
    assert sum(env.steps for env in envs) == batch.count
    assert sum(env.resets for env in envs) <= len(episodes) + num_envs
    assert set(Counter(batch["group"][batch.offsets[:-1]].tolist()).values()) == {group_size}


@pytest.mark.parametrize("kind", KINDS)
def test_envs_take_turns_when_few_episodes_may_begin(kind):
    envs = []
    with worker_of(of_kind(kind, counted(envs, 3), 5), num_envs=5) as worker:
        batch, _ = produce(worker, [2] * 10)
    assert sorted(Counter(batch.final_obs[:, 0].tolist()).values()) == [4] * 5


def test_a_worker_that_may_begin_nothing_does_not_touch_its_envs():
    envs = []
    with worker_of(of_kind("NextStep", counted(envs))) as worker:
        (produced,) = worker.as_producer().produce(Allowance(may_begin=0))
    assert produced.batch.count == sum(env.steps + env.resets for env in envs) == 0


def test_what_is_under_way_names_the_oldest_version_of_its_groups():
    with worker_of(partial(CountingEnv, 6), num_envs=1, group_size=2) as worker:
        producer = worker.as_producer()
        for version in (3, 4):
            worker.set_weights({"action": 0}, version)
            assert producer.produce(Allowance(may_begin=1))[0].batch.count == 0
            assert producer.under_way()[:2] == (1, 1)
            assert producer.under_way().oldest == 3
        assert producer.produce(Allowance(may_begin=0))[0].batch.count == 12
        assert producer.under_way()[:4] == (1, 0, 0, 12)


class Telling(gymnasium.Wrapper):
    """Its mask allows only the action that is the next step's number, and nothing at the end."""

    def __init__(self):
        super().__init__(CountingEnv())
        self.action_space = gymnasium.spaces.Discrete(13)

    def reset(self, **options):
        return self.env.reset(**options)[0], {"action_mask": np.arange(13) == 0}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        mask = (np.arange(13) == obs[2]) & (not (terminated or truncated))
        return obs, reward, terminated, truncated, {"action_mask": mask, "steps": int(obs[2])}


@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_masks_and_infos_stay_with_their_steps_while_other_envs_wait(kind, group_size):
    with worker_of(of_kind(kind, Telling), None, info_keys={"steps": -1}, group_size=group_size) as worker:
        batch, episodes = produce(worker, SPARING)
    t = batch["t"]
    assert batch["actions"].tolist() == t.tolist() == (batch["info"]["steps"] - 1).tolist()
    assert (batch["action_mask"] == (np.arange(13) == t[:, None])).all()
    assert (batch["new_action_mask"] == (np.arange(13) == t[:, None] + 1) & ~batch.episode_ends()[:, None]).all()
    assert [episode.info["steps"] for episode in episodes] == np.diff(batch.offsets).tolist()


class Tallying(ObservationConnector):
    """Counts the rows that it learns from, and shows each episode's observations so far in place of the last action."""

    rows = 0

    def initial_state(self, n):
        return np.zeros(n, np.int64)

    def observe(self, obs, state, prev_actions, prev_rewards, *, learn):
        self.rows += len(obs) * learn
        return np.column_stack([obs[:, :3], state]), state + 1


class Connected(CountingPolicy):
    def __init__(self, observation_space, action_space, config):
        super().__init__()
        self.connectors = Connectors([Tallying()], observation_space, action_space)


@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_idle_steps_reach_no_batch_and_no_connector(kind, group_size):
    with worker_of(of_kind(kind), Connected, group_size=group_size) as worker:
        batch, episodes = produce(worker, SPARING)
        assert worker.policy.connectors.listed[0].rows == batch.count + len(episodes)
    assert_whole(batch)
    assert batch["obs"][:, 3].tolist() == batch["t"].tolist()
    assert batch.final_obs[:, 3].tolist() == [episode.length for episode in episodes]


@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_those_of_the_delivered_episodes_alone(kind, group_size):
    def one():
        return TimeLimit(TransformReward(RecordEpisodeStatistics(CountingEnv((9, 1, 5))), lambda pay: 0.0), 7)

    with worker_of(of_kind(kind, one), group_size=group_size) as worker:
        batch, episodes = produce(worker, SPARING)
    lengths = dict(zip(batch["eps_id"][batch.offsets[:-1]].tolist(), np.diff(batch.offsets).tolist(), strict=True))
    assert len({episode.eps_id for episode in episodes}) == len(episodes) >= len(lengths) - 3
    for episode in episodes:
        assert episode.length == lengths[episode.eps_id]
        assert episode.episode_return == episode.length * (episode.length + 1) / 2


class Lives(gymnasium.Wrapper):
    """A game of six steps has three lives."""

    def __init__(self):
        super().__init__(RecordEpisodeStatistics(CountingEnv(6)))
        self.obs = None

    def reset(self, **options):
        if self.obs is None or self.obs[2] == 6:
            self.obs, _ = self.env.reset(**options)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, *_, info = self.env.step(action)
        return self.obs, reward, self.obs[2] % 2 == 0, False, info


@pytest.mark.parametrize("kind", KINDS)
def test_a_game_of_several_lives_counts_only_if_none_was_idle(kind):
    with worker_of(of_kind(kind, Lives), length=3) as worker:
        batch, episodes = produce(worker, [*SPARING, *[None] * 8, *SPARING])
    lives = Counter(map(tuple, batch.final_obs[:, :2].tolist()))
    assert {(episode.length, episode.episode_return) for episode in episodes} == {(6, 21)}
    assert len(episodes) == list(lives.values()).count(3)


def first_obs_by_group(batch):
    found = {}
    for row in batch.offsets[:-1]:
        found.setdefault(batch["group"][row], []).append(batch["obs"][row].tobytes())
    return found


def cartpole():
    return gymnasium.make("CartPole-v1")


@pytest.mark.parametrize(
    ("env", "num_envs"),
    [
        (cartpole, 1),
        (cartpole, 7),
        ("CartPole-v1", 2),
        *[(of_kind(mode, cartpole), 3) for mode in MODES],
        (lambda: AsyncVectorEnv([cartpole] * 2, shared_memory=False), 2),
    ],
)
def test_a_group_starts_from_one_observation_and_comes_whole(env, num_envs):
    with worker_of(env, None, num_envs, 10, group_size=4) as worker:
        groups = [starts for _ in range(6) for starts in first_obs_by_group(worker.sample()).values()]
    assert all(len(starts) == 4 and len(set(starts)) == 1 for starts in groups)
    assert len({starts[0] for starts in groups}) == len(groups) >= 6


@pytest.mark.slow
def test_an_atari_id_keeps_its_frames_and_scores_in_groups():
    spec = copy.copy(resolve("ALE/SpaceInvaders-v5"))
    spec.kwargs = spec.kwargs | {"max_num_frames_per_episode": 800}
    with stream_of(spec, None, num_envs_per_worker=2, rollout_fragment_length=50, group_size=3) as stream:
        batch = stream.next_batch()
        episodes = stream.pop_episodes()
    assert batch["obs"].shape[1:] == (4, 84, 84)
    assert [len(set(starts)) for starts in first_obs_by_group(batch).values()] == [1]
    assert [episode.length for episode in episodes] == np.diff(batch.offsets).tolist()
    assert sum(episode.episode_return for episode in episodes) >= 5 * batch["rewards"].sum() > 0


class Deaf(gymnasium.vector.VectorEnv):
    """Takes any seed and mask, and heeds neither."""

    metadata = {"autoreset_mode": "NextStep"}  # noqa: RUF012
    num_envs = 3
    single_observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float64)
    single_action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.random.default_rng().random((3, 1)), {}


@pytest.mark.parametrize(
    ("env", "name"), [(lambda: gymnasium.make_vec("CartPole-v1", 3), "CartPoleVectorEnv"), (Deaf, "Deaf")]
)
def test_a_vector_env_that_cannot_seed_one_lane_is_refused_by_name(env, name):
    with pytest.raises(OptionError, match=f"group_size.*{name} cannot"):
        worker_of(env, None, group_size=2)


def test_no_two_groups_of_a_worker_get_the_same_seed():
    groups = Groups(WorkerCounters(0, 1), 2)
    seeds = [groups.seed_of(groups.begin()) for _ in range(300_000)]
    assert seeds[::2] == seeds[1::2]
    assert len(set(seeds)) == 150_000


def test_groups_repeat_with_the_seed_and_differ_between_workers_and_resumes(tmp_path):
    def starts(batches):
        joined = SampleBatch.concat_samples(batches)
        return set(joined["group"].tolist()), set(joined["obs"][:, 0].tolist())

    options = {"group_size": 2, "deterministic": True, "replay_proportion": 0.5, "replay_buffer_num_slots": 20}
    with stream_of(CountingEnv, **options) as first, stream_of(CountingEnv, **options) as second:
        batches = list(islice(first, 8))
        assert_same(list(map(parts, batches)), list(map(parts, islice(second, 8))))
        first.save(tmp_path / "state")
    with stream_of(CountingEnv, resume_from=tmp_path / "state", **options) as resumed:
        later = list(islice(resumed, 4))
    assert later[0]["replayed"].any()
    for batch in batches + later:
        assert_whole(batch)
    new = [batch.select(~batch["replayed"][batch.offsets[:-1]]) for batch in later]
    with worker_of(CountingEnv, group_size=2, worker_index=2) as other:
        found = [starts(batches), starts(new), starts([other.sample(num_timesteps=100)])]
    for side in zip(*found, strict=True):
        assert len(set.union(*side)) == sum(map(len, side))


def test_a_workers_sample_takes_its_usual_arguments():
    with worker_of(CountingEnv, length=1, group_size=2) as worker:
        assert_whole(worker.sample())
        assert worker.sample(num_timesteps=100).count >= 100
        assert len(worker.sample(num_episodes=6, explore=False).offsets) == 7
        assert_whole(worker.sample(force_reset=True))
        with pytest.raises(OptionError, match="multiple of group_size=2"):
            worker.sample(num_episodes=3)


def test_an_episode_is_never_played_in_two_ways():
    with worker_of(partial(CountingEnv, (2, 9)), length=3) as worker:
        assert not worker.sample()["actions"].any()
        assert worker.sample(random_actions=True)["actions"].all()


def test_a_subclass_may_alter_whole_episodes():
    class Marking(RolloutWorker):
        def sample(self):
            batch = super().sample()
            batch["first"] = batch["t"] == 0
            return batch

    with Marking(CountingEnv, CountingPolicy, 2, 1, batch_mode="episodes") as worker:
        batch, _ = produce(worker, SPARING)
    assert_whole(batch)
    assert batch["first"].sum() == len(batch.final_obs)


@pytest.mark.parametrize(("limit", "words"), [("EPISODE_STEPS", "1,000 steps"), ("HELD_BYTES", "GiB")])
def test_an_episode_that_never_ends_meets_a_limit_that_names_the_cure(monkeypatch, limit, words):
    monkeypatch.setattr(limits, limit, 1000)
    with stream_of(partial(CountingEnv, 10**9)) as stream:
        with pytest.raises(WorkerError, match=f"{words}.*TimeLimit"):
            stream.next_batch()
        assert stream.stats()["num_worker_restarts"] == 0


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_mode": "complete_episodes"}, OptionError),
        ({"batch_mode": "unrolls", "group_size": 2}, OptionError),
        ({"group_size": 0}, OptionError),
        ({"group_size": 10**9}, OptionError),
        ({"postprocess": "returns"}, OptionTypeError),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(options, error):
    with pytest.raises(error, match=list(options)[-1]):
        stream_of(CountingEnv, **options)


def test_an_extra_may_not_be_called_group():
    class Grouping(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            return state, state, {"group": state}

    with worker_of(CountingEnv, Grouping) as worker, pytest.raises(BatchError, match="group"):
        worker.sample()


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), min_size=1), st.sampled_from([1, 40_000]))
def test_pending_rows_come_back_by_episode_and_in_order(fragments, row_bytes):
    held, rows = PendingRows(), []
    for number, ids in enumerate(fragments):
        numbers = number * 10 + np.arange(len(ids))
        wide = np.zeros((len(ids), row_bytes), np.uint8)
        held.add({"n": numbers, "wide": wide}, np.array(ids), np.array(ids) // 2)
        rows += zip(ids, numbers.tolist(), strict=True)
        if len(ids) % 2:
            groups = list({ids[0] // 2, ids[-1] // 2})
            eps_ids, _, taken = held.take(groups)
            expected = sorted(row for row in rows if row[0] // 2 in groups)
            assert list(zip(eps_ids.tolist(), taken["n"].tolist(), strict=True)) == expected
            rows = [row for row in rows if row not in expected]
        assert held.nbytes == len(rows) * (24 + row_bytes)


class Uneven(Counted):
    """One episode in five is ten times as long."""

    def reset(self, **options):
        result = super().reset(**options)
        self._lengths = [40 if self.np_random.random() < 0.2 else 4]
        return result


def assert_fair(stream, lag, num_episodes):
    lengths = []
    for batch in stream:
        assert_whole(batch)
        assert stream.stats()["weights_version"] - batch["weights_version"].min() <= lag
        lengths += np.diff(batch.offsets).tolist()
        if len(lengths) >= num_episodes:
            break
    stats = balanced(stream)
    assert abs(lengths.count(40) / len(lengths) - 0.2) < 0.03
    assert stats["num_steps_dropped"] <= 0.03 * stats["num_steps_sampled"]
    assert stats["weights_version"] > 5
    return stats


@pytest.mark.parametrize("lag", [0, 1, 2])
@pytest.mark.parametrize("kind", ["plain", "NextStep"])
def test_a_lag_bound_does_not_choose_short_episodes(kind, lag):
    options = {"num_envs_per_worker": 8, "rollout_fragment_length": 10, "train_batch_size": 200}
    with stream_of(of_kind(kind, Uneven, 8), max_policy_lag=lag, **options) as stream:
        stats = assert_fair(stream, lag, 1500)
        if kind == "plain":
            assert 0 <= sum(stream.workers.get_attr("steps")) - stats["num_steps_sampled"] < 8 * 40


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1, 2])
def test_a_lag_bound_is_as_fair_under_a_tree(ray_cluster, lag):
    options = {"num_envs_per_worker": 8, "rollout_fragment_length": 10, "train_batch_size": 200}
    with stream_of(Uneven, num_workers=2, num_aggregation_workers=1, max_policy_lag=lag, **options) as stream:
        assert_fair(stream, lag, 2500)


@pytest.mark.slow
def test_groups_come_through_central_inference_and_a_restart_and_spare_evaluations(ray_cluster):
    import ray

    def postprocess(batch, policy):
        batch["again"] = headrace.compute_batch_actions(policy, batch["obs"], batch["t"])[2]["state_in"]
        with pytest.raises(AttributeError, match="inference='central'"):
            policy.action  # noqa: B018
        return batch

    options = {"num_workers": 1, "inference": "central", "group_size": 2, "max_policy_lag": 1}
    with stream_of(CountingEnv, postprocess=postprocess, **options) as stream:
        batches = list(islice(stream, 5))
        ray.kill(stream.workers.remote_workers()[0])
        batches += islice(stream, 15)
        assert stream.stats()["num_worker_restarts"] == 1
        assert sorted(episode.length for episode in stream.evaluate(9).result()) == [1] * 3 + [5] * 3 + [12] * 3
    joined = SampleBatch.concat_samples(batches)
    assert_whole(joined)
    assert joined["again"].tolist() == joined["t"].tolist()
    names = joined.final_obs[:, 0].tolist()
    assert names[::2] == names[1::2]
    assert len(set(names)) == len(set(joined["group"].tolist())) == len(names) // 2


def test_recorded_episodes_are_whole_and_have_the_envs_own_observations(tmp_path):
    with stream_of(of_kind("NextStep"), Connected, output=tmp_path, max_policy_lag=0, train_batch_size=10) as stream:
        list(islice(stream, 10))
        sampled = stream.stats()["num_steps_sampled"]
    rows = SampleBatch.concat_samples(headrace.read_recording(tmp_path))
    assert rows.count == sampled
    assert not rows["env_obs"][:, 3].any()
    assert rows["obs"][:, 3].tolist() == rows["t"].tolist() == (rows["new_env_obs"][:, 2] - 1).tolist()
    ends = rows.episode_ends()
    assert rows["t"][ends].sum() + ends.sum() == rows.count
