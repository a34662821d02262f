"""Makes policies from what the user gave: an instance, a class, a factory or a spec."""

import pickle
from functools import lru_cache
from typing import Any, NamedTuple

import cloudpickle

from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Nest
from headrace.policies.calling import check_is_policy, seed_policy
from headrace.policies.factory import create_policy_for_framework, policy_state
from headrace.policies.random_policy import RandomPolicy
from headrace.policies.spec import PolicySpec, can_build, merge_configs, spec_of


class Stored(NamedTuple):
    """A policy as it travels to a worker."""

    spec: PolicySpec
    state: Nest


class CopyOf:
    """A factory that makes copies of an instance as it was. All snapshots of one policy share a single one."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __call__(self, observation_space: Any = None, action_space: Any = None, config: Any = None) -> Any:
        policy = pickle.loads(self._pickled)
        if (device := (config or {}).get("device")) is not None:
            if not hasattr(getattr(policy, "module", None), "to"):
                raise OptionError(
                    f"A copy of this {type(policy).__name__} cannot be moved to device {device!r}. "
                    'Pass its class or a factory, which gets config["device"].'
                )
            policy.module.to(device)
        return policy

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_factory, (self._pickled,)


@lru_cache(maxsize=8)
def _copy_factory(pickled: bytes) -> CopyOf:
    return CopyOf(pickled)


def copy_of(policy: Any) -> CopyOf:
    try:
        return CopyOf(cloudpickle.dumps(policy))
    except Exception as error:
        raise OptionTypeError(
            f"policy: each worker needs a copy of this {type(policy).__name__}, but it cannot be pickled ({error}). "
            "Pass its class or a factory instead."
        ) from error


def is_instance(given: Any) -> bool:
    if given is None or isinstance(given, type | PolicySpec):
        return False
    if callable(given) and not hasattr(given, "compute_actions"):
        return False
    check_is_policy(given, "policy")
    return True


def spec_for(given: Any, config: Any, spaces: tuple[Any, Any] | None) -> PolicySpec:
    """A whole spec for anything but an instance."""
    spec = given if isinstance(given, PolicySpec) else PolicySpec(given)
    defaults = spaces or (None, None)
    observation_space = defaults[0] if spec.observation_space is None else spec.observation_space
    action_space = defaults[1] if spec.action_space is None else spec.action_space
    if observation_space is None or action_space is None:
        raise OptionError("The agents' spaces differ, so a policy that no agent plays needs a PolicySpec with them.")
    merged = merge_configs(config, spec.config)
    return PolicySpec(spec.policy_class or RandomPolicy, observation_space, action_space, merged)


def create(policy_id: str, spec: PolicySpec, worker_index: int, seed: int | None) -> Any:
    spaces = spec.observation_space, spec.action_space
    return create_policy_for_framework(policy_id, spec.policy_class, spec.config, *spaces, worker_index, seed=seed)


def copy(policy: Any, seed: int) -> Any:
    twin = copy_of(policy)()
    seed_policy(twin, seed)
    return twin


def rebuilding_spec(policy: Any, spaces: tuple[Any, Any]) -> PolicySpec:
    """The policy's own spec if that can build it again, else one that copies it."""
    spec = spec_of(policy)
    if spec is None:
        return PolicySpec(copy_of(policy), *spaces)
    return spec if can_build(spec) else PolicySpec(copy_of(policy), spec.observation_space, spec.action_space)


def store(policy: Any, spec: PolicySpec) -> Stored:
    return Stored(spec, policy_state(policy))
