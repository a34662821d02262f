"""Gymnasium's vector envs give their single envs' true values, with none of their methods replaced."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward

from headrace import HeadraceError, OptionError, RolloutWorker, sample_stream
from headrace.testing import CountingEnv, check_env
from tests.workers.test_env_habits import NUMBER, Duo, Steps
from tests.workers.test_scores import results

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
SAME_STEP = AutoresetMode.SAME_STEP
Forked = partial(AsyncVectorEnv, context="fork")
VECTORS = pytest.mark.parametrize("vector", [SyncVectorEnv, Forked], ids=["sync", "async"])


@VECTORS
@pytest.mark.parametrize("batch_mode", ["unrolls", "episodes"])
@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.wrappers.vector.RecordEpisodeStatistics])
def test_a_users_vector_env_keeps_its_methods_its_envs_and_its_mode(vector, wrap, batch_mode):
    core = vector([CountingEnv] * 2, autoreset_mode=SAME_STEP)
    env = wrap(core)
    names = set(vars(core)), set(vars(env))
    envs = list(getattr(core, "envs", ()))
    with RolloutWorker(lambda: env, batch_mode=batch_mode) as worker:
        batch = worker.sample()
        assert (set(vars(core)), set(vars(env))) == names
        assert getattr(core, "envs", []) == envs and core.autoreset_mode is SAME_STEP
    assert np.array_equal(batch.next_obs()[:, 2], batch["t"] + 1)


@VECTORS
def test_a_whole_number_in_one_envs_info_does_not_cut_anothers_fraction(vector):
    makers = [partial(Steps, tell=lambda t, cost=cost: {"cost": cost}) for cost in (0, 0.5)]
    with RolloutWorker(lambda: VectorWrapper(vector(makers)), None, 2, 4, info_keys=["cost"]) as worker:
        assert worker.sample()["info"]["cost"].tolist() == [0] * 4 + [0.5] * 4


@VECTORS
def test_what_the_callable_or_a_wrapper_sets_on_the_vector_env_reaches_its_envs(vector):
    class Raising(VectorWrapper):
        def reset(self, **options):
            self.env.set_attr("length", 2.0)
            return self.env.reset(**options)

    def make():
        env = vector([partial(gymnasium.make, "CartPole-v1")] * 2)
        env.set_attr("gravity", 1.6)
        return Raising(env)

    with sample_stream(make, num_workers=0) as stream:
        stream.next_batch()
        assert (stream.workers.get_attr("gravity"), stream.workers.get_attr("length")) == ([1.6] * 2, [2.0] * 2)


def test_an_error_in_an_async_envs_process_is_raised_with_its_traceback():
    with RolloutWorker(partial(Forked, [Steps, partial(Steps, pay=lambda t: 1 / (t - 3))])) as worker:
        with pytest.raises(ZeroDivisionError) as caught:
            worker.sample()
        assert "In env 1" in caught.value.__notes__[0]
        with pytest.raises(HeadraceError, match="earlier error"):
            worker.sample()


def test_copies_with_different_spaces_are_refused():
    sizes = iter([2, 3])
    with pytest.raises(OptionError, match="need the same spaces"):
        RolloutWorker(lambda: Steps(actions=spaces.Discrete(next(sizes))), num_envs=2)


class Doubling(SyncVectorEnv):
    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, 2 * rewards, *rest


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_subclass_is_stepped_by_its_own_step_and_still_scored(mode):
    def make():
        return Doubling([lambda: TransformReward(RecordEpisodeStatistics(CountingEnv()), np.sign)], autoreset_mode=mode)

    assert set(RolloutWorker(make).sample()["rewards"]) == {2}
    assert results(make) == {(5, 15), (1, 1), (12, 78)}


class Reusing(Steps):
    """Its steps return one array, to which its reset writes. `how` says what the reset returns."""

    def __init__(self, how="the array"):
        super().__init__()
        self.how = how
        self.held = np.zeros(1, np.float32)

    def reset(self, **options):
        super().reset()
        self.held[:] = 0
        return {"the array": self.held, "a copy": self.held.copy(), "another value": self.held + 50}[self.how], {}

    def step(self, action):
        self.held[:], *rest = super().step(action)
        return self.held, *rest


def reusing_info():
    held = {}
    return Steps(tell=lambda t: held.update(t=t) or held)


@pytest.mark.parametrize("vector", [Forked, Doubling], ids=["async", "subclass"])
@pytest.mark.parametrize(
    "makers",
    [[Reusing], [partial(Reusing, "a copy")], [partial(Reusing, "another value")], [Steps, Reusing], [reusing_info]],
)
def test_a_same_step_env_whose_reset_overwrites_the_final_observation_is_refused(vector, makers):
    env = partial(vector, makers, autoreset_mode=SAME_STEP)
    with pytest.raises(OptionError, match=r"writes to the array.*env_stepping='processes'"), RolloutWorker(env) as one:
        one.sample()


@pytest.mark.filterwarnings("error:.*same-step")
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_same_step_async_env_may_end_where_it_begins(shared_memory):
    makers = [partial(Steps, lambda t: np.float32([t % 4]))] * 2
    with RolloutWorker(partial(Forked, makers, shared_memory, autoreset_mode=SAME_STEP), None, 2, 4) as worker:
        assert worker.sample().next_obs()[:, 0].tolist() == [1, 2, 3, 0] * 2


@pytest.mark.parametrize("changes", [False, True])
def test_an_array_that_a_same_step_async_env_always_returns_is_refused_only_once_it_changes(changes):
    class Carrying(Steps):
        def __init__(self):
            super().__init__(self.observe, observations=spaces.Dict(t=NUMBER, bag=NUMBER))
            self.bag = np.zeros(1, np.float32)

        def observe(self, t):
            self.bag[:] = changes and t > 15
            return {"t": np.float32([t]), "bag": self.bag}

        def step(self, action):
            obs, reward, _, truncated, info = super().step(action)
            return obs, reward, self.t == 20, truncated, info

    with RolloutWorker(partial(Forked, [Carrying], autoreset_mode=SAME_STEP)) as worker:
        if changes:
            with pytest.raises(OptionError, match="writes to the array"):
                worker.sample()
        else:
            assert worker.sample().final_obs["t"].tolist() == [[20], [20]]


@pytest.mark.parametrize("kind", [Steps, Reusing])
def test_an_env_that_cannot_be_made_twice_is_judged_by_its_final_observations(kind, tmp_path):
    class Licensed(kind):
        def __init__(self):
            super().__init__()
            (tmp_path / "in use").touch(exist_ok=False)

        def close(self):
            (tmp_path / "in use").unlink()

    with RolloutWorker(partial(Forked, [Licensed], autoreset_mode=SAME_STEP)) as worker:
        if kind is Steps:
            assert set(worker.sample().final_obs[:, 0]) == {4}
        else:
            with pytest.raises(OptionError, match="could not rule that out"):
                worker.sample()


class Endless(Steps):
    def step(self, action):
        return np.float32([1]), 0.0, False, False, {}


class EndlessDuo(Duo):
    def __init__(self):
        self.envs = {"a": Endless(), "b": Endless()}


@pytest.mark.parametrize("env", [Endless, EndlessDuo, partial(SyncVectorEnv, [Endless])])
def test_check_env_passes_no_env_that_it_has_not_seen_end(env):
    with pytest.raises(AssertionError, match=r"no episode ended.*timeout_s"):
        check_env(env, timeout_s=0.05)


class Visitors(Duo):
    """It has no `possible_agents`, and its agents have new names in each episode."""

    visits = 0

    @property
    def possible_agents(self):
        raise AttributeError("possible_agents")

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return self.envs["a"].action_space

    def reset(self, seed=None, options=None):
        self.visits += 1
        self.agents = [f"visitor {self.visits}"]
        return [{self.agents[0]: part} for part in self.envs["a"].reset()]

    def step(self, actions):
        (agent,) = self.agents
        result = self.envs["a"].step(actions[agent])
        self.agents = [] if result[2] else self.agents
        return [{agent: part} for part in result]


def test_check_env_judges_agents_that_come_later_too():
    def spoilt():
        env = Visitors(see=lambda t: [np.nan if env.visits == 2 else t])
        return env

    check_env(Visitors)
    with pytest.raises(AssertionError, match="NaN"):
        check_env(spoilt)


def test_check_env_takes_an_asynchronous_envpool():
    import envpool

    assert check_env(partial(envpool.make_gymnasium, "CartPole-v1", num_envs=4, batch_size=2, num_threads=1)) is None


class Late(gymnasium.vector.VectorEnv):
    """It says next-step mode, but resets in the step that ends an episode: the last of check_env's second fragment."""

    num_envs, single_observation_space, single_action_space = 1, NUMBER, spaces.Discrete(2)
    autoreset_mode = AutoresetMode.NEXT_STEP

    def reset(self, **options):
        self.t = 0
        return np.float32([[0]]), {}

    def step(self, actions):
        self.t = (self.t + 1) % 16
        return np.float32([[self.t]]), np.ones(1), np.array([self.t == 0]), np.zeros(1, bool), {}


def test_check_env_plays_past_an_end_however_little_time_it_has(monkeypatch):
    monkeypatch.setattr("headrace.testing.env_check._SECONDS", 0)
    with pytest.raises(AssertionError, match="gave a reward"):
        check_env(Late)
