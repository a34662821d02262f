"""Spaces that the user declares, so that the learner's process need make no env; and checks of an env's spaces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import gymnasium

from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.spaces.values import Space, same_space
from headrace.workers.envs.env_info import Agent, EnvInfo

DeclaredSpace: TypeAlias = Space | Mapping[Any, Space]
"""The space of one env; for a PettingZoo env, a dict with each agent's."""


def _by_agent(option: str, given: DeclaredSpace) -> Mapping[Agent, Space]:
    if isinstance(given, gymnasium.Space):
        return {None: given}
    if not (isinstance(given, Mapping) and given and all(isinstance(x, gymnasium.Space) for x in given.values())):
        raise OptionTypeError(f"{option} must be a Gymnasium space, or a dict with each agent's, not {given!r}.")
    return given


def declared_info(
    observation_space: DeclaredSpace | None, action_space: DeclaredSpace | None, num_envs: int | None
) -> EnvInfo | None:
    if observation_space is None and action_space is None:
        return None
    if observation_space is None or action_space is None:
        raise OptionError("Give both observation_space and action_space, or neither.")
    observations = _by_agent("observation_space", observation_space)
    actions = _by_agent("action_space", action_space)
    if observations.keys() != actions.keys():
        raise OptionError(f"observation_space is for {_whom(observations)}, but action_space for {_whom(actions)}.")
    return EnvInfo(num_envs or 1, {agent: (space, actions[agent]) for agent, space in observations.items()})


def _whom(by_agent: Mapping[Agent, object]) -> str:
    return "a single agent" if None in by_agent else f"the agents {list(by_agent)}"


def check_declared(declared: EnvInfo, found: EnvInfo, num_envs_counts: bool) -> EnvInfo:
    """Raises unless the env is as declared. Returns the declared spaces, since their order of keys is to count."""
    if declared.spaces.keys() != found.spaces.keys():
        raise OptionError(
            f"observation_space and action_space are for {_whom(declared.spaces)}, but the env has "
            f"{_whom(found.spaces)}. A PettingZoo env takes a dict with each agent's space."
        )
    for agent, spaces in declared.spaces.items():
        for name, said, own in _differences(agent, spaces, found.spaces[agent]):
            raise OptionError(f"{name} is declared as {said}, but the env's is {own}.")
    if num_envs_counts and declared.num_envs != found.num_envs:
        raise OptionError(
            f"env returns a vector env of {found.num_envs}. With declared spaces the learner's process cannot see "
            f"that, so give num_envs_per_worker={found.num_envs}."
        )
    return replace(found, spaces=declared.spaces)


def check_same_spaces(stream: EnvInfo, found: EnvInfo) -> EnvInfo:
    """Raises unless an env for `evaluate` has the stream's spaces. Returns those, since their order of keys counts.

    A PettingZoo env may have other agents. The league checks that each fits its policy.
    """
    if stream.multi_agent != found.multi_agent:
        raise OptionError(f"evaluate's env has {_whom(found.spaces)}, but the stream's has {_whom(stream.spaces)}.")
    spaces = {agent: stream.spaces.get(agent, own) for agent, own in found.spaces.items()}
    for agent in spaces:
        for name, wanted, own in _differences(agent, spaces[agent], found.spaces[agent]):
            raise OptionError(f"evaluate's env must have the stream's spaces, but its {name} is {own}, not {wanted}.")
    return replace(found, spaces=spaces)


def _differences(agent: Agent, wanted: Sequence[Space], found: Sequence[Space]) -> Iterator[tuple[str, Space, Space]]:
    """The name and both versions of each of an agent's two spaces that differs."""
    for option, said, own in zip(("observation_space", "action_space"), wanted, found, strict=True):
        name = option if agent is None else f"{option}[{agent!r}]"
        if not same_space(said, own):
            yield name, said, own
