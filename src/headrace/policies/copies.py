"""Copies of policy instances, so that no two owners share one."""

import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from types import FunctionType
from typing import TYPE_CHECKING, TypeVar

from headrace.core import pickling
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Policy
from headrace.policies.calling import seed_policy
from headrace.policies.spaces import Space
from headrace.policies.spec import Config, PolicySpec

if TYPE_CHECKING:
    from headrace.policies.torch.policy import TorchPolicy

_Held = TypeVar("_Held")


class CopyOf:
    """A factory that makes copies of an instance as it was. All snapshots of one policy share a single one."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __call__(self, observation_space: Space, action_space: Space, config: Config) -> Policy:
        policy: Policy = pickle.loads(self.pickled)
        if (device := config.get("device")) is not None:
            if not (hasattr(policy, "module") and hasattr(policy.module, "to")):
                raise OptionError(
                    f"A copy of this {type(policy).__name__} cannot be moved to device {device!r}. "
                    'Pass its class or a factory, which gets config["device"].'
                )
            policy.module.to(device)
        return policy

    def __repr__(self) -> str:
        return "the copy of an instance that has no spec"

    def __reduce__(self) -> tuple[object, ...]:
        return _copy_factory, (self.pickled,)


@lru_cache(maxsize=8)
def _copy_factory(pickled: bytes) -> CopyOf:
    return CopyOf(pickled)


def copy_of(policy: Policy) -> CopyOf:
    try:
        return CopyOf(pickling.dumps(policy, _pickler_for(policy)))
    except Exception as error:
        raise OptionTypeError(
            f"policy: each worker needs a copy of this {type(policy).__name__}, but it cannot be pickled ({error}). "
            "Pass its class or a factory instead."
        ) from error


def _pickler_for(policy: Policy) -> type[pickling.Pickler]:
    if sys.modules.get("torch") is None:
        return pickling.Pickler
    from headrace.policies.torch.copying import CpuPickler, ModulePickler

    # A policy of the user's may note elsewhere which device its tensors are on.
    return CpuPickler if as_torch_policy(policy) else ModulePickler


def copy(policy: Policy, seed: int) -> Policy:
    """What a worker would get of this instance, seeded."""
    twin: Policy = pickle.loads(copy_of(policy).pickled)
    seed_policy(twin, seed)
    return twin


def may_share(spec: PolicySpec) -> bool:
    """Whether its factory may return an object that exists already."""
    return isinstance(spec.policy_class, FunctionType | partial)


def reference(value: _Held) -> Callable[[], _Held | None]:
    """A weak one if its class allows that, so that a league's snapshots do not all stay in memory."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def unshared(spec: PolicySpec, *own: Policy | None) -> PolicySpec:
    """A spec whose factory gives a copy wherever it would return one of the `own` policies, or wrap its module."""
    held = [reference(getattr(policy, "module", policy)) for policy in own if policy is not None]
    if not held or not may_share(spec) or (factory := spec.policy_class) is None:
        return spec

    def make(observation_space: Space, action_space: Space, config: Config) -> Policy:
        built = factory(observation_space, action_space, config)
        shared = any(getattr(built, "module", built) is other() for other in held)
        return copy_of(built)(observation_space, action_space, {}) if shared else built

    return replace(spec, policy_class=make)


def as_torch_policy(policy: Policy) -> "TorchPolicy | None":
    if sys.modules.get("torch") is None:  # Then it is no TorchPolicy, and torch need not be imported to see that.
        return None
    from headrace.policies.torch.policy import TorchPolicy

    return policy if isinstance(policy, TorchPolicy) else None
