"""Builds again a subclass of a shipped policy that adds connectors in its constructor.

Its spec lists them, as it does those that a config asked for, so they must not be added a second time.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from headrace.core.errors import StorageError
from headrace.core.interfaces import Policy
from headrace.policies.calling import close_policy
from headrace.policies.spec import Config, PolicySpec, listed_connectors, merge_configs, spec_of
from headrace.policies.storage.config_encoding import encode_config

_Built = TypeVar("_Built", bound=Policy)


def rebuilt_with_own_connectors(policy_class: Callable[..., _Built], spec: PolicySpec, config: Config) -> _Built | None:
    """The policy for the env's own spaces, if it can end up with just the connectors that the spec lists."""
    listed = list(listed_connectors(spec))
    bases = policy_class.__mro__[1:] if isinstance(policy_class, type) else ()
    if not listed or not any(base.__module__.startswith("headrace.policies.") for base in bases):
        return None
    # Given none, it shows its own. Any others were the caller's, which it put before or after them.
    attempts: list[list[object]] = [[]]
    for given in attempts:
        policy = policy_class(
            spec.observation_space, spec.action_space, merge_configs(config, {"connectors": given} if given else None)
        )
        own = listed_connectors(spec_of(policy))
        if _described(own) == _described(listed):
            return policy
        close_policy(policy)
        if own and not given:
            attempts += [each for each in (listed, listed[: -len(own)], listed[len(own) :]) if each]
    return None


def _described(connectors: Sequence[object]) -> object:
    try:
        return encode_config(list(connectors), "connectors")
    except StorageError:
        return list(map(type, connectors))
