"""An env's error says where it happened, exactly enough to repeat it."""

import os
import re
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import ClipReward
from pettingzoo.classic import rps_v2
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

import headrace
from headrace import RolloutWorker, WorkerError, sample_stream
from headrace.testing import CountingEnv, CountingPolicy, check_env


class Fragile(CountingEnv):
    """Fails in the third episode if it `breaks`, and says itself where it was."""

    def __init__(self, breaks=None, fault="step"):
        super().__init__((2, 3, 6))
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float64)
        self.fault = fault
        self.breaks = headrace.worker_context().env_index == 1 if breaks is None else breaks

    def reset(self, *, seed=None, options=None):
        self.seeded_with = self.seeded_with if seed is None else seed
        self.obs, info = super().reset(seed=seed)
        if self.breaks and self.fault == "reset" and self.obs[1] == 2:
            raise ValueError(f"in the reset for episode 2 after reset(seed={self.seeded_with}).")
        return self.obs, info

    def step(self, action):
        if self.breaks and self.obs[1:3].tolist() == [2, 4]:
            if self.fault == "exit":
                os._exit(3)
            raise ValueError(
                f"in step 4 of episode 2 after reset(seed={self.seeded_with}), with the action {action.tolist()}."
            )
        self.obs, *rest = super().step(0)
        return self.obs, *rest


def vector(kind, mode, fault):
    return kind([partial(Fragile, breaks, fault) for breaks in (False, True)], autoreset_mode=mode)


def error_of(env, kind=ValueError, policy=None, num_envs=2, **options):
    def sample_for_ever():
        while True:
            worker.sample()

    with RolloutWorker(env, policy, num_envs, 4, seed=0, **options) as worker, pytest.raises(kind) as raised:
        sample_for_ever()
    return raised.value


@pytest.mark.parametrize("fault", ["step", "reset"])
@pytest.mark.parametrize(
    "options", [{}, {"batch_mode": "episodes"}, {"env_stepping": "threads"}, {"worker_index": 3}], ids=str
)
def test_the_note_agrees_with_what_the_env_itself_knows(fault, options):
    error = error_of(partial(Fragile, fault=fault), **options)
    assert error.__notes__ == [f"It happened in env 1 of worker {options.get('worker_index', 0)}, {error}"]


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize(("fault", "is_wrapped"), [("step", False), ("step", True), ("reset", True)])
def test_so_it_does_in_gymnasiums_vector_envs(kind, mode, fault, is_wrapped):
    make = partial(vector, kind, mode, fault)
    error = error_of((lambda: ClipReward(make(), 0, 9)) if is_wrapped else make)
    if (kind, mode, fault) == (AsyncVectorEnv, AutoresetMode.SAME_STEP, "reset"):  # One command steps and resets.
        assert error.__notes__[-1].startswith("It happened in env 1 of worker 0, in step 2 of episode 1 ")
    else:
        assert error.__notes__[-1] == f"It happened in env 1 of worker 0, {error}"


def test_the_process_of_an_async_vector_env_that_dies_is_named():
    error = error_of(partial(vector, AsyncVectorEnv, AutoresetMode.NEXT_STEP, "exit"), (EOFError, ConnectionError))
    assert error.__notes__[0].startswith("It happened in env 1 of worker 0, in step 4 of episode 2 after reset(seed=")


@pytest.mark.parametrize("fault", ["step", "exit"])
def test_the_warning_about_a_lost_process_has_the_note(fault, caplog):
    with RolloutWorker(partial(Fragile, fault=fault), None, 2, 4, env_stepping="processes") as worker:
        while not caplog.records:
            worker.sample()
    note = caplog.records[0].message.splitlines()[-1]
    told = note.removeprefix("It happened in env 1 of worker 0, ")
    assert re.fullmatch(r"in step 4 of episode 2 after reset\(seed=\d+\), with the action \[\S+, \S+\]\.", told)
    assert fault == "exit" or f"ValueError: {told}" in caplog.text


class Knowing(CountingEnv):
    """Knows its latest seed, episode and step, or the episode that it is to be reset for."""

    def reset(self, *, seed=None, options=None):
        self.seeded_with = self.seeded_with if seed is None else seed
        self.obs, info = super().reset(seed=seed)
        self.has_ended = False
        return self.obs, info

    def step(self, action):
        self.obs, reward, terminated, truncated, info = super().step(action)
        self.has_ended = terminated or truncated
        return self.obs, reward, terminated, truncated, info

    def line(self, seed, action):
        _, episode, t, _ = self.obs
        if self.has_ended:
            return f"in the reset for episode {episode + 1} after reset(seed={seed})"
        return f"in step {t} of episode {episode} after reset(seed={seed}), with the action {action}"


class OwnStep(SyncVectorEnv):
    """Fails in one of its own steps, with what its envs know."""

    def __init__(self, mode, last_step, seeds_each):
        super().__init__([partial(Knowing, lengths) for lengths in [(5, 1, 12), 3, 1000]], autoreset_mode=mode)
        self.last_step, self.seeds_each = last_step, seeds_each

    def reset(self, *, seed=None, options=None):
        if isinstance(seed, int):
            self.seeded_with, self.num_steps = seed, 0
        return super().reset(seed=seed, options=options)

    def step(self, actions):
        if self.num_steps == self.last_step:
            lines = [f"in step {self.num_steps} after reset(seed={self.seeded_with}), for"]
            for index, env in enumerate(self.envs):
                seed = env.seeded_with if self.seeds_each else self.seeded_with
                lines.append(f"  env {index}, {env.line(seed, actions[index])}")
            raise ValueError("\n".join(lines))
        self.num_steps += 1
        return super().step(actions)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("last_step", [0, 7, 301])
@pytest.mark.parametrize(
    "options", [{}, {"batch_mode": "episodes"}, {"batch_mode": "episodes", "group_size": 2}], ids=str
)
def test_a_vector_env_with_its_own_step_has_a_line_for_each_env(mode, last_step, options):
    error = error_of(partial(OwnStep, mode, last_step, "group_size" in options), num_envs=3, **options)
    assert error.__notes__ == [f"It happened in the vector env of worker 0, {error}."]


def test_so_has_its_reset_of_some_envs():
    class OwnReset(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            if options:
                raise ValueError(self.envs[0].seeded_with)
            return super().reset(seed=seed)

    error = error_of(partial(OwnReset, [partial(Knowing, 9), partial(Knowing, 2)], autoreset_mode="Disabled"))
    line = f"env 1, in the reset for episode 1 after reset(seed={error})"
    assert error.__notes__ == [f"It happened in the vector env of worker 0, in a reset, for\n  {line}."]


def test_the_note_of_a_wide_native_vector_env_is_bounded():
    error = error_of("CartPole-v1", AssertionError, CountingPolicy(config={"action": 7}), num_envs=2000)
    _, *lines, rest = error.__notes__[0].splitlines()
    for env, line in enumerate(lines):
        assert re.fullmatch(rf"  env {env}, in step 0 of episode 0 after reset\(seed=\d+\), with the action 7", line)
    assert rest == f"  and {2000 - len(lines):,} more." and 3000 < len(error.__notes__[0]) < 3500


@pytest.mark.parametrize("env_stepping", ["lockstep", "threads"])
@pytest.mark.parametrize(
    ("make", "base", "actions"),
    [
        (rps_v2.env, BaseWrapper, "'player_1': 2"),
        (rps_v2.parallel_env, BaseParallelWrapper, "'player_0': 2, 'player_1': 2"),
    ],
)
def test_a_pettingzoo_envs_actions_are_named_by_agent(make, base, actions, env_stepping):
    class Breaking(base):
        def reset(self, seed=None, options=None):
            self.seeded_with = seed
            self.num_steps = 0
            return super().reset(seed=seed)

        def step(self, action):
            if self.num_steps == 3:
                raise ValueError(self.seeded_with)
            self.num_steps += 1
            return super().step(action)

    policy = CountingPolicy(config={"action": 2})
    error = error_of(lambda: Breaking(make()), ValueError, policy, env_stepping=env_stepping)
    told = f"in step 3 of episode 0 after reset(seed={error}), with the action {{{actions}}}."
    assert error.__notes__[0] in [f"It happened in env {env} of worker 0, {told}" for env in (0, 1)]


class FragileInWorkerTwo(Fragile):
    def __init__(self):
        super().__init__()
        self.breaks &= headrace.worker_context().worker_index == 2


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_remote_workers_error_is_repeated_in_this_process():
    local = error_of(FragileInWorkerTwo, worker_index=2)
    options = {"num_envs_per_worker": 2, "seed": 0, "max_worker_restarts": 0}
    with sample_stream(FragileInWorkerTwo, num_workers=2, **options) as stream, pytest.raises(WorkerError) as raised:
        for _ in stream:
            pass
    assert local.__notes__[0] in str(raised.value)


def test_every_env_is_closed_although_the_first_one_raises():
    closed = []

    class Stubborn(CountingEnv):
        def close(self):
            closed.append(self)
            if len(closed) == 1:
                raise OSError("The simulator will not stop.")

    with pytest.raises(OSError, match="will not stop"):
        RolloutWorker(Stubborn, num_envs=3).close()
    assert len(set(closed)) == 3


def test_check_env_takes_a_simulator_that_allows_one_instance_at_a_time():
    running = set()

    class Exclusive(CountingEnv):
        def __init__(self):
            super().__init__()
            if running:
                raise OSError("The port is taken.")
            running.add(self)

        def close(self):
            running.discard(self)

    check_env(Exclusive)
    assert not running
