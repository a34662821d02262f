"""Calls any policy, whichever of the optional methods and arguments it has."""

import inspect
import secrets
from collections.abc import Mapping
from typing import Any

from headrace.core.errors import OptionTypeError
from headrace.core.nest import Nest

_REQUIRED_METHODS = ("compute_actions", "get_weights", "set_weights")


def check_is_policy(obj: Any, name: str) -> None:
    if isinstance(obj, type):
        raise OptionTypeError(f"{name} must be a policy, not the class {obj.__name__}. Make an instance of it.")
    if missing := [f"{method}()" for method in _REQUIRED_METHODS if not callable(getattr(obj, method, None))]:
        raise OptionTypeError(f"{name} must be a policy, but {type(obj).__name__} has no {' or '.join(missing)}.")


def seed_policy(policy: Any, seed: int | None) -> None:
    """None means fresh entropy, so that copies of one policy part ways."""
    if callable(reseed := getattr(policy, "seed", None)):
        # 32 bits is the most that every framework's seeding accepts.
        reseed(secrets.randbits(32) if seed is None else seed)


def close_policy(policy: Any) -> None:
    """Closes the policy, and then its session: the factory makes that part of `close`."""
    if callable(close := getattr(policy, "close", None)):
        close()


class PolicyCaller:
    """Reads a policy's signature once, so that each step pays for the call alone."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        named = inspect.signature(policy.compute_actions).parameters
        self.wants_timestep = "timestep" in named
        self.wants_info = "info" in named
        self._plain = not (self.wants_timestep or self.wants_info)

    def initial_state(self, batch_size: int) -> Nest:
        make = getattr(self.policy, "get_initial_state", None)
        state = None if make is None else make(batch_size)
        return () if state is None else state

    def act(
        self, obs: Nest, state: Nest, *, explore: bool, action_mask: Nest = None, timestep: int = 0, info: Any = None
    ) -> tuple[Nest, Nest, Mapping[str, Nest]]:
        if self._plain:
            output = self.policy.compute_actions(obs, state, explore=explore, action_mask=action_mask)
        else:
            optional: dict[str, Any] = {"timestep": timestep} if self.wants_timestep else {}
            if self.wants_info:
                optional["info"] = info
            output = self.policy.compute_actions(obs, state, explore=explore, action_mask=action_mask, **optional)
        # Unpacking alone would take three rows of a bare array for the three parts.
        if not isinstance(output, (tuple, list)) or len(output) != 3:
            found = f"{len(output)} values" if isinstance(output, (tuple, list)) else type(output).__name__
            raise OptionTypeError(
                f"{type(self.policy).__name__}.compute_actions() must return (actions, state, extras), not {found}."
            )
        actions, state, extras = output
        return actions, () if state is None else state, {} if extras is None else extras
