"""Tells users whether their env will sample rightly."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from headrace.core import nest
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import real_number
from headrace.core.errors import HeadraceError
from headrace.core.interfaces import Allowance, Batch
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space, leaf_spaces
from headrace.policies.numpy.distributions import CHOICE_SPACES, Choices
from headrace.testing.checks import CheckError
from headrace.workers.envs import making
from headrace.workers.envs.vector.autoreset import same_obs
from headrace.workers.envs.vector.layers import Vector, plain_envs_in
from headrace.workers.envs.vector.modes import autoreset_mode
from headrace.workers.rollout_worker import RolloutWorker

_SECONDS = 1.0
_EPISODES = 20
_FRAGMENT_LENGTH = 8
_TELLING_ENDS = 3
"""If this many final observations all equal the next episode's first, it is no coincidence."""


def check_env(env: making.EnvLike, *, timeout_s: float = 30.0) -> None:
    """Plays an env at random, and raises unless it samples rightly, also across the end of an episode.

    It makes the env twice, one after the other. It plays for 20 episodes or a second, or until its first end.

    Args:
        env: Anything that `sample_stream` takes as `env`.
        timeout_s: How long it plays, after its first steps, for an episode to end.

    Raises:
        AssertionError: It says why the env would not sample rightly, or that no episode ended in time.
    """
    timeout_s = real_number("timeout_s", timeout_s)
    with ExitStack() as cleanup:
        try:
            _check(env, timeout_s, cleanup)
        except CheckError:
            raise
        except Exception as error:
            said = error if isinstance(error, HeadraceError) else f"It raised {error!r}"
            raise CheckError(f"This env would not sample rightly. {said}") from error


class _Seen:
    """What the play has shown so far."""

    def __init__(self, num_envs: int, doubts_finals: bool) -> None:
        self._num_envs = num_envs
        self.num_episodes = 0
        self.has_ended: dict[object, bool] = {}
        """For each agent that has acted."""
        self._doubts_finals = doubts_finals
        self._finals_that_start: list[bool] = []
        """For each end: whether its final observation is new, and also the next episode's first."""
        self._finals: dict[int, Nest] = {}
        """The new final observations that wait to be compared, by the id of their env's next episode."""

    def note(self, agent: object, batch: SampleBatch) -> None:
        self.has_ended[agent] = self.has_ended.get(agent, False) or bool(batch.episode_ends().any())
        if self._doubts_finals:
            self._compare_finals(batch)
        if len(self._finals_that_start) >= _TELLING_ENDS and all(self._finals_that_start):
            raise CheckError(
                "At each episode's end, info['final_obs'] was the observation that step() returned. Either the vector "
                "env resets a step later, so declare NEXT_STEP; or its reset writes to the array that is final_obs, "
                "so give a copy."
            )

    def _compare_finals(self, batch: SampleBatch) -> None:
        """A vector env's env i of n plays the episodes i, i + n, i + 2n and so on."""
        obs = batch["obs"]
        ids = batch["eps_id"].tolist()
        for place, row in enumerate(batch.episode_ends().nonzero()[0].tolist()):
            final = nest.take(batch.final_obs, [place])
            if same_obs(final, nest.take(obs, [row])):
                self._finals_that_start.append(False)
            else:
                self._finals[ids[row] + self._num_envs] = final
        for row in (batch["t"] == 0).nonzero()[0].tolist():
            if ids[row] in self._finals:
                self._finals_that_start.append(same_obs(self._finals.pop(ids[row]), nest.take(obs, [row])))

    def lacking(self) -> str | None:
        """What is yet to be seen."""
        if not self.num_episodes:
            return "no episode ended"
        if unended := [agent for agent, has_ended in self.has_ended.items() if not has_ended]:
            return f"no episode of the agents {unended} ended"
        if self._doubts_finals and all(self._finals_that_start):
            return "too few episodes ended to tell their final observations from the next ones' first"
        return None


def _check(env: making.EnvLike, timeout_s: float, cleanup: ExitStack) -> None:
    made = making.make_all(env, None)
    cleanup.enter_context(closing(made.ownership()))
    with closing(made):  # Before the worker makes its own, since a simulator may allow only one instance at a time.
        info = made.describe()
        seen = _Seen(info.num_envs, doubts_finals=made.vector is not None and _reports_own_finals(made.vector))
    ids = {agent: f"agent {index}" for index, agent in enumerate(info.spaces)}

    def policy_of(agent: object) -> str:
        return ids.get(agent, "agent 0")  # An env without `possible_agents` may bring new agents.

    league = {"policies": list(ids.values()), "policy_mapping_fn": policy_of} if info.multi_agent else {}
    make_worker: Callable[..., RolloutWorker[Batch]] = RolloutWorker
    worker = cleanup.enter_context(make_worker(env, rollout_fragment_length=_FRAGMENT_LENGTH, seed=0, **league))

    def play() -> None:
        for produced in worker.as_producer().produce(Allowance()):
            batch = produced.batch
            seen.num_episodes += len(produced.episodes.table) if produced.episodes else 0
            for agent, (space, _) in info.spaces.items():
                part = batch if isinstance(batch, SampleBatch) else batch.get(ids[agent])
                if part:
                    _check_values(space, part.compress()["obs"], "obs" if agent is None else f"{agent}'s obs")
                    seen.note(agent, part)

    play()  # Untimed, since an env may compile itself in its first steps.
    began = time.monotonic()
    while lacking := seen.lacking():
        if time.monotonic() - began > timeout_s:
            raise CheckError(
                f"In {timeout_s:g} s of random play {lacking}, and most faults show only at an episode's end. Give "
                "check_env a longer timeout_s, or the env a shorter time limit."
            )
        play()
    play()  # A vector env's wrong autoreset mode may show only in the step after an end.
    while seen.num_episodes < _EPISODES and time.monotonic() - began < _SECONDS:
        play()


def _reports_own_finals(env: Vector) -> bool:
    is_made_of_single_envs = plain_envs_in(env) or isinstance(env.unwrapped, AsyncVectorEnv)
    return autoreset_mode(env) is AutoresetMode.SAME_STEP and not is_made_of_single_envs


def _check_values(space: Space, obs: Nest, name: str) -> None:
    """A Box's bounds don't matter to sampling, so they are not checked."""
    leaves = nest.flatten(obs, sorted_levels=0)[0]
    for (path, part), leaf in zip(leaf_spaces(space, name).items(), leaves, strict=False):
        if leaf.dtype.kind == "f" and np.isnan(leaf).any():
            raise CheckError(f"{path} holds NaN, from which no network can choose an action.")
        if isinstance(part, CHOICE_SPACES):
            choices = Choices(part)
            outside = (leaf < choices.start) | (leaf >= choices.start + choices.counts)
            if outside.any():
                raise CheckError(f"{path} holds {leaf[outside][0]}, which is not among the choices of {part}.")
