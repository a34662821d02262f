"""Checks any policy, and calls it, whichever of the optional methods and arguments it has."""

import inspect
import secrets
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache

import numpy as np
from numpy import ndarray  # Looking up `np.ndarray` at each step is slow enough to measure.

from headrace.core import nest
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Policy
from headrace.core.nest import Nest
from headrace.core.process.stages import POLICY, running_clock
from headrace.policies.connectors import skip_check
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.generators import seed_own_generators

_REQUIRED_METHODS = ("compute_actions", "get_weights", "set_weights")
_SEQUENCES = (tuple, list)
_LONGEST_ID = 255
_NOT_IN_IDS = frozenset('/\\<>:"|?*')

ATTRIBUTES = ".attributes"
"""In a TorchPolicy's state, the key of what its module holds besides weights. No weight's name starts with a dot."""


def validate_policy_id(policy_id: object) -> None:
    """Raises an `OptionError` for an id that could not be a file's name, or an `OptionTypeError` if it is no string.

    An id has 1 to 255 printable characters, none of `/ \\ < > : " | ? *`, and no dot or space at its end. Headrace
    never makes a path of one, but your own logs and tools may.
    """
    if not isinstance(policy_id, str):
        raise OptionTypeError(f"A policy id must be a string, not {policy_id!r}.")
    if not 0 < len(policy_id) <= _LONGEST_ID:
        raise OptionError(f"A policy id must have 1 to {_LONGEST_ID} characters, not {len(policy_id)}.")
    if not policy_id.isprintable() or _NOT_IN_IDS.intersection(policy_id) or policy_id.endswith((".", " ")):
        raise OptionError(
            f"The policy id {policy_id!r} is not allowed. An id is printable, holds none of "
            f"{' '.join(sorted(_NOT_IN_IDS))} and does not end in a dot or a space."
        )


def check_is_policy(obj: object, name: str) -> None:
    if isinstance(obj, type):
        raise OptionTypeError(f"{name} must be a policy, not the class {obj.__name__}. Make an instance of it.")
    if missing := [f"{method}()" for method in _REQUIRED_METHODS if not callable(getattr(obj, method, None))]:
        raise OptionTypeError(f"{name} must be a policy, but {type(obj).__name__} has no {' or '.join(missing)}.")


def check_weights(owner: str, weights: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses all but a dict with these names and shapes. Called first, so weights that do not fit change nothing."""
    if not isinstance(weights, Mapping):
        raise OptionTypeError(f"{owner}'s weights must be a dict of arrays, not {type(weights).__name__}.")
    if weights.keys() != shapes.keys():
        missing = [name for name in shapes if name not in weights]
        unknown = [name for name in weights if name not in shapes]
        raise OptionError(f"The weights do not fit {owner}: {missing} are missing and {unknown} are unknown.")
    for name, shape in shapes.items():
        try:
            given = tuple(np.shape(weights[name]))
        except ValueError as error:
            raise OptionError(f"{owner}'s weight {name!r} is not an array: {error}") from error
        if given != shape:
            raise OptionError(f"{owner}'s weight {name!r} must have shape {tuple(shape)}, not {given}.")


def seed_policy(policy: Policy, seed: int | None, built_from: object = None) -> None:
    """Seeds all of a policy's noise. None means fresh entropy, so that copies of one policy differ.

    `built_from` holds the factory and the config of a new policy. Generators in those are the user's, and stay.
    """
    if seed is None:
        seed = secrets.randbits(32)  # 32 bits are the most that every framework's seeding accepts.
    seed_own_generators(policy, seed, built_from)  # First, so that the policy's own method has the last word.
    if callable(reseed := getattr(policy, "seed", None)):
        reseed(seed)


def close_policy(policy: Policy) -> None:
    """Calls the policy's `close`, if it has one. The builder has made that end the policy's session too."""
    if callable(close := getattr(policy, "close", None)):
        close()


def _argument_names(function: Callable[..., object]) -> Collection[str]:
    return inspect.signature(function).parameters.keys()


# A league makes a new caller whenever a policy comes into play, which may be at each episode.
_argument_names_of_method = lru_cache(maxsize=64)(_argument_names)


class PolicyCaller:
    """Calls a policy. It reads the signature once, so that each step pays for the call alone."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        compute = policy.compute_actions
        named = _argument_names_of_method(compute.__func__) if inspect.ismethod(compute) else _argument_names(compute)
        self.wants_timestep = "timestep" in named
        self.wants_info = "info" in named
        self.connectors = connectors_of(policy)
        self._is_plain = not (self.wants_timestep or self.wants_info or self.connectors)

    def initial_state(self, batch_size: int) -> Nest:
        make = getattr(self.policy, "get_initial_state", None)
        if make is None:
            return ()
        with running_clock().in_stage(POLICY):
            state = make(batch_size)
        return () if state is None else as_numpy(state)

    def act(
        self, obs: Nest, state: Nest, explore: bool, action_mask: Nest = None, timestep: int = 0, info: Nest = None
    ) -> tuple[Nest, Nest, Mapping[str, Nest]]:
        """`obs` must have been through the policy's connectors."""
        compute: Callable[..., object] = self.policy.compute_actions
        if self._is_plain:
            output = compute(obs, state, explore=explore, action_mask=action_mask)
        else:
            optional: dict[str, object] = {"timestep": timestep} if self.wants_timestep else {}
            if self.wants_info:
                optional["info"] = info
            token = skip_check.running.set(self.connectors)
            try:
                output = compute(obs, state, explore=explore, action_mask=action_mask, **optional)
            finally:
                skip_check.running.reset(token)
                skip_check.note_output(None)
        # Without this check, a bare array of three rows would unpack as the three parts.
        if not isinstance(output, _SEQUENCES) or len(output) != 3:
            found = f"{len(output)} values" if isinstance(output, _SEQUENCES) else type(output).__name__
            raise OptionTypeError(
                f"{type(self.policy).__name__}.compute_actions() must return (actions, state, extras), not {found}."
            )
        actions, state, extras = output
        if type(actions) is not ndarray:
            actions = as_numpy(actions)
        if type(extras) is dict and extras:
            for value in extras.values():
                if type(value) is not ndarray:
                    extras = as_numpy(extras)
                    break
        if state is None:
            state = ()
        elif type(state) is tuple:
            for part in state:
                if type(part) is not ndarray:
                    state = as_numpy(state)
                    break
        elif type(state) is not ndarray:
            state = as_numpy(state)
        return actions, state, {} if extras is None else extras


def as_numpy(value: Nest) -> Nest:
    """Converts the arrays of torch, JAX and the like, and leaves all else as it is."""
    if isinstance(value, np.ndarray | np.generic):
        return value
    if type(value) is dict:
        return {key: as_numpy(item) for key, item in value.items()}
    if isinstance(value, Mapping | tuple | list):
        return nest.map_leaves(as_numpy, value)
    if hasattr(value, "detach"):
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    if not hasattr(value, "__array__"):
        return value
    array = np.array(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
