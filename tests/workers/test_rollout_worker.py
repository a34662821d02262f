from collections import defaultdict
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from headrace import HeadraceError, MLPPolicy, RolloutWorker, worker_context
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import assert_same, parts

MODES = pytest.mark.parametrize("mode", list(AutoresetMode))


def vector(makers, mode, kind=SyncVectorEnv):
    # Without a copy the env writes each step's observations into the array of the last.
    return lambda: kind(makers, autoreset_mode=mode, copy=False)


def check_counting(batches, lengths):
    """Replays each env's script. Returns the rows that each env gave."""
    rows, ids = defaultdict(list), {}
    for batch in batches:
        obs, successor = batch["obs"], batch.next_obs()
        assert successor.tolist() == np.column_stack([obs[:, :2], obs[:, 2] + 1, batch["actions"]]).tolist()
        assert batch["t"].tolist() == batch["state_in"].tolist() == obs[:, 2].tolist()
        assert batch["rewards"].tolist() == (obs[:, 2] + 1).tolist()
        if batch.unroll_length:
            view = batch.unrolls()
            assert (view["obs"][:, :, 0] == view["obs"][:, :1, 0]).all()
            assert view["initial_state"].tolist() == view["t"][:, 0].tolist()
            assert view["bootstrap_obs"].tolist() == successor[batch.unroll_length - 1 :: batch.unroll_length].tolist()
        flags = batch["terminateds"].tolist(), batch["truncateds"].tolist(), batch["eps_id"].tolist()
        for (name, episode, t, _), terminated, truncated, eps_id in zip(obs.tolist(), *flags, strict=True):
            rows[name].append((episode, t, terminated, truncated))
            assert ids.setdefault(eps_id, (name, episode)) == (name, episode)
    assert len(set(ids.values())) == len(ids)
    for got in rows.values():
        script = [
            (k, t, t == n - 1 and k % 2 == 0, t == n - 1 and k % 2 == 1)
            for k in range(got[-1][0] + 1)
            for n in [lengths[k % len(lengths)]]
            for t in range(n)
        ]
        assert got == script[: len(got)]
    return rows


class Tallied(CountingEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


@MODES
@given(st.lists(st.integers(1, 15), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 9))
def test_every_real_transition_arrives_once_with_its_successor_flags_and_state(mode, lengths, num_envs, length):
    envs = [Tallied(lengths) for _ in range(num_envs)]
    env = vector([lambda env=env: env for env in envs], mode)
    with RolloutWorker(env, CountingPolicy, rollout_fragment_length=length, seed=0) as worker:
        batches = []
        for version in range(8):
            worker.set_weights({"action": version}, version)
            batches.append(worker.sample())
    rows = check_counting(batches, lengths)
    assert all(0 <= env.steps - len(rows[env._name]) < length for env in envs)
    assert all(batch.count >= num_envs * length for batch in batches)
    assert all(np.array_equal(batch["actions"], batch["weights_version"]) for batch in batches)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12))
def test_envs_that_drift_apart_keep_their_rows_whatever_is_asked_for(requests):
    class Drifting(CountingEnv):
        def __init__(self, length):
            super().__init__(length)

    env = vector([partial(Drifting, n) for n in (1, 2, 30)], AutoresetMode.NEXT_STEP)
    worker, seen = RolloutWorker(env, CountingPolicy, seed=0), defaultdict(list)
    for steps in requests:
        batch = worker.sample(num_timesteps=steps)
        assert batch.count >= steps
        assert np.array_equal(batch.next_obs()[:, 2], batch["t"] + 1)
        for name, episode, t, _ in batch["obs"].tolist():
            seen[name].append((episode, t))
    assert all(any(got == [divmod(i, n) for i in range(len(got))] for n in (1, 2, 30)) for got in seen.values())


@MODES
def test_an_async_vector_env_needs_no_adapter(mode):
    with RolloutWorker(vector([CountingEnv] * 2, mode, AsyncVectorEnv), CountingPolicy, seed=0) as worker:
        assert len(check_counting([worker.sample() for _ in range(3)], (5, 1, 12))) == 2


class Masked(gymnasium.Env):
    """Allows one action a step, and none once it is over."""

    action_space = spaces.Discrete(3)

    def __init__(self, where):
        self.where = where
        fields = {"pair": spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))])}
        self.observation_space = spaces.Dict(
            fields | ({"action_mask": spaces.MultiBinary(3)} if where == "obs" else {})
        )

    def look(self):
        mask = {"action_mask": ((np.arange(3) == self.t % 3) & (self.t < 4)).astype(np.int8)}
        obs = {"pair": (self.t, np.full(2, self.t, np.float32))}
        return (obs | mask, {}) if self.where == "obs" else (obs, mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = int(self.np_random.integers(3))
        return self.look()

    def step(self, action):
        assert action == self.t % 3
        self.t += 1
        obs, info = self.look()
        return obs, 0.0, self.t == 4, False, info


@MODES
@pytest.mark.parametrize("where", ["obs", "info"])
def test_masks_and_nested_observations_are_carried_through(mode, where):
    batch = RolloutWorker(vector([partial(Masked, where)] * 3, mode), MLPPolicy, seed=0).sample()
    t = batch["obs"]["pair"][0]
    assert batch["action_mask"].tolist() == (np.arange(3) == t[:, None] % 3).tolist()
    assert np.array_equal(batch.next_obs()["pair"][1][:, 0], t + 1)


def test_nested_continuous_actions_are_clipped_for_the_env_and_kept_raw_in_the_batch():
    class Steered(CountingEnv):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Dict(gear=spaces.Discrete(2), turn=spaces.Box(-1, 1, (1,)))

        def step(self, action):
            assert self.action_space.contains(action)
            return super().step(0)

    class Wild(CountingPolicy):
        def compute_actions(self, obs, state, *, explore=True, action_mask=None, timestep=None, info=None):
            actions = {"gear": np.ones(2, int), "turn": np.full((2, 1), 5.0)}
            return actions, state, {"timestep": np.full(2, timestep)}

    batch = RolloutWorker(Steered, Wild, 2, 4).sample()
    assert batch["actions"]["turn"].tolist() == [[5.0]] * 8
    assert batch["timestep"].tolist() == [0, 2, 4, 6] * 2


@MODES
def test_num_episodes_gives_exactly_that_many_whole_episodes_without_favouring_short_ones(mode):
    worker = RolloutWorker(vector([partial(CountingEnv, n) for n in (2, 70)], mode), CountingPolicy, seed=0)
    earlier = worker.sample()
    batch = worker.sample(num_episodes=5)
    assert batch["t"].tolist() == [t for n in (2, 70, 2, 70, 2) for t in range(n)]
    assert np.array_equal(batch.next_obs()[:, 2], batch["t"] + 1)
    assert not set(batch["eps_id"]) & (set(earlier["eps_id"]) | set(worker.sample()["eps_id"]))


def test_evaluation_options_do_what_they_say():
    worker = RolloutWorker("CartPole-v1", MLPPolicy, num_envs=4, seed=0)
    worker.sample()
    greedy = worker.sample(explore=False)
    assert np.array_equal(greedy["actions"], worker.policy.compute_actions(greedy["obs"], (), explore=False)[0])
    random = worker.sample(random_actions=True)
    assert random["action_logp"] == pytest.approx(np.log(0.5))
    assert set(random) == set(greedy)
    assert worker.sample(force_reset=True).unrolls()["t"][:, 0].tolist().count(0) >= 3
    assert RolloutWorker(CountingEnv, CountingPolicy, 2).sample(num_timesteps=130).count == 130
    with pytest.raises(HeadraceError, match="not both"):
        worker.sample(num_episodes=1, num_timesteps=1)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_one_seed_gives_distinct_repeatable_streams(env):
    def sample(index):
        return RolloutWorker(env, MLPPolicy, 3, seed=5, worker_index=index).sample()

    first, second = sample(1), sample(2)
    assert_same(parts(first), parts(sample(1)))
    for column in ("obs", "actions"):
        unrolls = [unroll.tobytes() for batch in (first, second) for unroll in batch.unrolls()[column]]
        assert len(set(unrolls)) == len(unrolls)
    assert not set(first["eps_id"]) & set(second["eps_id"])


def test_native_vector_envs_are_used_and_pong_works_by_its_id():
    assert (
        type(RolloutWorker("CartPole-v1", num_envs=2)._collector._stepper._stack.core).__name__ == "CartPoleVectorEnv"
    )
    with RolloutWorker("ALE/Pong-v5", num_envs=2, rollout_fragment_length=10) as worker:
        batch = worker.sample()
    assert batch["obs"].shape == (20, 4, 84, 84)
    assert np.array_equal(batch.next_obs()[:, :3], batch["obs"][:, 1:])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ales_final_frames_follow_the_last_row(mode):
    from ale_py.vector_env import AtariVectorEnv

    env = partial(AtariVectorEnv, "pong", 2, autoreset_mode=mode, max_num_frames_per_episode=200, num_threads=1)
    batch = RolloutWorker(env, rollout_fragment_length=120, seed=0).sample()
    assert len(batch.final_obs) >= 4
    assert np.array_equal(batch.next_obs()[:, :3], batch["obs"][:, 1:])


@pytest.mark.parametrize(
    ("extras", "message"),
    [({"rewards": np.zeros(1)}, "Rename"), ({"value": 0.0}, "'value' .* one row for each"), ([1], "must be a dict")],
)
def test_a_policys_bad_extras_are_named(extras, message):
    class Bad(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            return np.zeros(1, int), state, extras

    with pytest.raises(HeadraceError, match=message):
        RolloutWorker(CountingEnv, Bad).sample()


class InPlace(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, step_info=()):
        self.obs, self.step_info = np.zeros(1, np.float32), dict(step_info)

    def reset(self, **options):
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, 0.0, False, bool(self.obs[0] == 3), self.step_info


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_env_that_reuses_its_array_keeps_its_final_observation(mode):
    env = InPlace if mode is None else lambda: SyncVectorEnv([InPlace], autoreset_mode=mode)
    with RolloutWorker(env, rollout_fragment_length=6) as worker:
        assert worker.sample().next_obs().ravel().tolist() == [1, 2, 3, 1, 2, 3]


def test_a_mask_that_reset_lacks_is_not_ignored():
    with (
        RolloutWorker(partial(InPlace, {"action_mask": np.array([1, 0])})) as worker,
        pytest.raises(ValueError, match=r"action_mask.*reset"),
    ):
        worker.sample()


def test_weights_with_a_bad_version_are_not_loaded_under_the_old_one():
    with RolloutWorker(CountingEnv, CountingPolicy) as worker:
        with pytest.raises(HeadraceError, match="version"):
            worker.set_weights({"action": 1}, -1)
        assert set(worker.sample()["actions"]) == {0}


def test_when_one_env_cannot_be_made_the_earlier_ones_are_closed():
    closed = []

    class Licensed(CountingEnv):
        def __init__(self):
            super().__init__()
            self.index = worker_context().env_index
            if self.index == 2:
                raise OSError("no licence is left")

        def close(self):
            closed.append(self.index)

    with pytest.raises(OSError, match="no licence"):
        RolloutWorker(Licensed, num_envs=3)
    assert sorted(closed) == [0, 1]
