"""Tells users whether their env will sample rightly."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from headrace.core import nest
from headrace.core.batch import SampleBatch
from headrace.core.errors import HeadraceError
from headrace.core.interfaces import Batch
from headrace.core.nest import Nest
from headrace.policies.conform import conformer
from headrace.policies.distributions import CHOICE_SPACES, Choices
from headrace.policies.spaces import Space, leaf_spaces
from headrace.testing.checks import CheckError
from headrace.workers.envs import making
from headrace.workers.envs.vector.autoreset import same_obs
from headrace.workers.envs.vector.making import AsyncSameStepWarning, autoreset_mode
from headrace.workers.rollout_worker import RolloutWorker

_SECONDS, _EPISODES, _FRAGMENT_LENGTH = 1.0, 20, 8
_TELLING_ENDS = 3


def check_env(env: making.EnvLike) -> None:
    """Raises an AssertionError that says why `env`, anything that `env=` takes, would not sample rightly.

    It makes the env twice, and plays at random for 20 episodes or a second. It cannot judge what it does not reach.
    """
    with warnings.catch_warnings(), ExitStack() as cleanup:
        warnings.simplefilter("ignore", AsyncSameStepWarning)
        try:
            _check(env, cleanup)
        except CheckError:
            raise
        except Exception as error:
            said = error if isinstance(error, HeadraceError) else f"It raised {error!r}"
            raise CheckError(f"This env would not sample rightly. {said}") from error


def _check(env: making.EnvLike, cleanup: ExitStack) -> None:
    made = making.make(env, None)
    cleanup.enter_context(closing(making.Claim(made)))
    cleanup.callback(making.close, made)
    inner = None if isinstance(made, list) else made.unwrapped
    if isinstance(inner, AsyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
        _check_final_obs_lasts(inner.env_fns[0])
    info = making.describe(made)
    ids = {agent: f"agent {index}" for index, agent in enumerate(info.spaces)}
    league = {"policies": list(ids.values()), "policy_mapping_fn": ids.get} if info.multi_agent else {}
    make_worker: Callable[..., RolloutWorker[Batch]] = RolloutWorker
    worker = cleanup.enter_context(make_worker(env, rollout_fragment_length=_FRAGMENT_LENGTH, seed=0, **league))
    deadline, ends = time.monotonic() + _SECONDS, 0
    finals_that_start: list[bool] = []
    while ends < _EPISODES * len(ids) and time.monotonic() < deadline:
        batch = worker.sample()
        if isinstance(batch, SampleBatch):
            finals_that_start += _finals_that_start(batch)
        for agent, (space, _) in info.spaces.items():
            if part := batch if isinstance(batch, SampleBatch) else batch.get(ids[agent]):
                _check_values(space, part.compress()["obs"], "obs" if agent is None else f"{agent}'s obs")
                ends += int(part.episode_ends().sum())
    is_same_step = not isinstance(made, list) and autoreset_mode(made) is AutoresetMode.SAME_STEP
    is_own_kind = not isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    if is_same_step and is_own_kind and len(finals_that_start) >= _TELLING_ENDS and all(finals_that_start):
        raise CheckError(
            "At each episode's end, info['final_obs'] was the observation that step() returned. Either the vector env "
            "resets a step later, so declare NEXT_STEP; or its reset writes to the array that is final_obs, so give "
            "a copy."
        )


def _finals_that_start(batch: SampleBatch) -> list[bool]:
    """For each end with a row after it: whether its final observation is new, and also the next episode's first."""
    obs, answers = batch["obs"], []
    for place, row in enumerate(batch.episode_ends().nonzero()[0].tolist()):
        if (row + 1) % _FRAGMENT_LENGTH:
            final = nest.take(batch.final_obs, [place])
            answers.append(same_obs(final, nest.take(obs, [row + 1])) and not same_obs(final, nest.take(obs, [row])))
    return answers


def _check_values(space: Space, obs: Nest, name: str) -> None:
    """A Box's bounds don't matter to sampling, so they are not checked."""
    leaves = nest.flatten(obs, sorted_levels=0)[0]
    for (path, part), leaf in zip(leaf_spaces(space, name).items(), leaves, strict=False):
        if leaf.dtype.kind == "f" and np.isnan(leaf).any():
            raise CheckError(f"{path} holds NaN, from which no network can choose an action.")
        if isinstance(part, CHOICE_SPACES):
            choices = Choices(part)
            if (outside := (leaf < choices.start) | (leaf >= choices.start + choices.counts)).any():
                raise CheckError(f"{path} holds {leaf[outside][0]}, which is not among the choices of {part}.")


def _random_action(space: Space, obs: Nest, info: Nest) -> Nest:
    holders = [holder for holder in (obs, info) if isinstance(holder, dict) and "action_mask" in holder]
    if holders and isinstance(space, gymnasium.spaces.Discrete):
        return space.sample(np.asarray(holders[0]["action_mask"], np.int8))
    return space.sample()


def _check_final_obs_lasts(make: Callable[[], gymnasium.Env[Nest, Nest]]) -> None:
    with closing(make()) as env:
        obs, info = env.reset(seed=0)
        conform, deadline = conformer(env.observation_space, "obs"), time.monotonic() + _SECONDS / 2
        while time.monotonic() < deadline:
            obs, _, terminated, truncated, info = env.step(_random_action(env.action_space, obs, info))
            if terminated or truncated:
                final = conform(obs, ())
                env.reset()
                if same_obs(final, conform(obs, ())):
                    return
                raise CheckError(
                    "The env's reset() writes to the array that its step() returned, so a same-step AsyncVectorEnv "
                    "reports the wrong final observation. Return a copy, or use the default autoreset mode."
                )
