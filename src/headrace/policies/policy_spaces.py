"""The spaces that a policy was made for, and whether it can play in an env's."""

from typing import NamedTuple, Self, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces

from headrace.core.errors import OptionError
from headrace.core.interfaces import Policy
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space, is_text, leaf_spaces, parts_of
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.numpy.distributions import CHOICE_SPACES, Choices
from headrace.policies.spec import spec_of

Spaces: TypeAlias = tuple[Space, Space]
"""The observation space and the action space."""


class PolicySpaces(NamedTuple):
    """The spaces of the env that a policy was made for, each None if it does not tell."""

    observations: Space | None = None
    actions: Space | None = None
    same_bounds: bool = False
    """Whether a Box of actions must have the same bounds, as action connectors need. Else clipping makes it fit."""

    @classmethod
    def of(cls, policy: Policy) -> Self:
        connectors = connectors_of(policy)
        found: tuple[object, object]
        spec = spec_of(policy)
        if spec:
            found = spec.observation_space, spec.action_space
        elif connectors:
            found = connectors.env_spaces
        else:
            found = getattr(policy, "observation_space", None), getattr(policy, "action_space", None)
        observations, actions = (space if isinstance(space, gymnasium.Space) else None for space in found)
        return cls(observations, actions, connectors is not None and connectors.change_actions)

    def or_else(self, env: Spaces) -> Spaces:
        """The policy's spaces, and the env's for any that it does not tell."""
        observations = env[0] if self.observations is None else self.observations
        return observations, env[1] if self.actions is None else self.actions

    def misfit(self, env: Spaces) -> str | None:
        """Says where the policy does not fit `env`, or None if it does."""
        own = self.or_else(env)
        return _misfit("obs", own[0], env[0], False) or _misfit("actions", own[1], env[1], self.same_bounds)


def spaces_for(policy: Policy, env: Spaces) -> Spaces:
    """The spaces of what a worker gives the policy, or its connectors, and takes from it.

    The env's dtypes stay, but the order of keys is the policy's.
    """
    own = PolicySpaces.of(policy).or_else(env)
    connectors = connectors_of(policy)
    actions = connectors.action_space if connectors and connectors.change_actions else _ordered(env[1], own[1])
    return _ordered(env[0], own[0]), actions


def _ordered(space: Space, like: Space) -> Space:
    """`space`, with its keys in the order that they have in `like`."""
    own = dict(parts_of(space) or ())
    likes = dict(parts_of(like) or ())
    if not own or own.keys() != likes.keys():
        return space
    parts: list[tuple[Nest, Space]] = [(key, _ordered(own[key], part)) for key, part in likes.items()]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple([part for _, part in parts])


def check_arrays(policy: Policy, env: Spaces) -> None:
    """Refuses the spaces whose values no column can hold, unless the policy's connectors replace them."""
    connectors = connectors_of(policy)
    seen = (connectors.observation_space, connectors.action_space) if connectors else env
    for name, space in (leaf_spaces(seen[0], "obs") | leaf_spaces(seen[1], "actions")).items():
        if isinstance(space, spaces.Sequence | spaces.Graph | spaces.OneOf):
            raise OptionError(
                f"{name} is a {type(space).__name__} space, whose values differ in shape, so no column can hold them. "
                "Pad them to arrays, in a wrapper of the env or in a connector whose build() returns their space."
            )


def _misfit(name: str, own: Space, given: Space, same_bounds: bool) -> str | None:
    ours = dict(parts_of(own) or ())
    theirs = dict(parts_of(given) or ())
    if ours and ours.keys() == theirs.keys() and isinstance(own, spaces.Dict) == isinstance(given, spaces.Dict):
        problems = (_misfit(f"{name}[{key!r}]", ours[key], theirs[key], same_bounds) for key in ours)
        return next(filter(None, problems), None)
    if own is given:
        return None
    fits = _observations_fit(own, given) if name.startswith("obs") else _actions_fit(own, given, same_bounds)
    return None if fits else f"the space of {name} is {given}, but the policy was made for {own}"


def _observations_fit(own: Space, given: Space) -> bool:
    if isinstance(own, spaces.Discrete | spaces.MultiDiscrete):  # Each choice has its own input, or embedding.
        if not isinstance(given, CHOICE_SPACES) or own.shape != given.shape:
            return False
        ours, theirs = Choices(own), Choices(given)
        return bool(np.all((ours.start <= theirs.start) & (theirs.start + theirs.counts <= ours.start + ours.counts)))
    if isinstance(own, spaces.Box | spaces.MultiBinary):
        return own.shape == given.shape and (_is_float(own) or not _is_float(given))
    return is_text(given) if is_text(own) else own == given


def _actions_fit(own: Space, given: Space, same_bounds: bool) -> bool:
    if isinstance(own, CHOICE_SPACES) and isinstance(given, CHOICE_SPACES):
        ours, theirs = Choices(own), Choices(given)
        return np.array_equal(ours.counts, theirs.counts) and bool(np.all(ours.start == theirs.start))
    if isinstance(own, spaces.Box) and isinstance(given, spaces.Box):
        if own.shape != given.shape or _is_float(own) != _is_float(given):
            return False
        return not same_bounds or (np.allclose(own.low, given.low) and np.allclose(own.high, given.high))
    return own == given


def _is_float(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "f"
