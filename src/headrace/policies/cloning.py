"""Clones policy instances through a pickle, so that no two owners share one."""

import io
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Policy
from headrace.core.nest import Array
from headrace.core.process import pickling
from headrace.core.spaces.values import Space
from headrace.policies.calling import seed_policy
from headrace.policies.spec import Config, PolicySpec

if TYPE_CHECKING:
    from headrace.policies.torch.policy import TorchPolicy

_Value = TypeVar("_Value")

_SMALLEST_APART_BYTES = 1024
"""Smaller arrays stay inside the pickle."""


class _Loader(pickle.Unpickler):
    def __init__(self, pickled: bytes, arrays: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = [np.array(array) for array in arrays]

    def persistent_load(self, number: int) -> Array:
        return self._arrays[number]


class CloneFactory:
    """A policy factory that makes clones of an instance as it was when the factory was made.

    The instance's large arrays are kept apart from its pickle, so that a PolicyMap can put them on disk.
    """

    def __init__(self, pickled: bytes, arrays: Sequence[Array]) -> None:
        self.pickled = pickled
        self.arrays = arrays

    def __call__(self, observation_space: Space, action_space: Space, config: Config) -> Policy:
        policy: Policy = _Loader(self.pickled, self.arrays).load()
        device = config.get("device")
        if device is not None:
            if not (hasattr(policy, "module") and hasattr(policy.module, "to")):
                raise OptionError(
                    f"A copy of this {type(policy).__name__} cannot be moved to device {device!r}. "
                    'Pass its class or a factory, which gets config["device"].'
                )
            policy.module.to(device)
        return policy

    def __repr__(self) -> str:
        return "the copy of an instance that has no spec"


def clone_factory(policy: Policy) -> CloneFactory:
    arrays: list[Array] = []
    numbers: dict[int, int] = {}

    class ArraysApart(_pickler_for(policy)):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            if type(value) is not np.ndarray or value.nbytes < _SMALLEST_APART_BYTES or value.dtype.kind not in "biufc":
                return None
            if id(value) not in numbers:
                numbers[id(value)] = len(arrays)
                arrays.append(value)
            return numbers[id(value)]

    made = CloneFactory(_dumps(policy, ArraysApart), [np.array(array) for array in arrays])
    # The pickler's class lives until the next garbage collection, and must not keep the arrays alive that long.
    arrays.clear()
    return made


def with_arrays(spec: PolicySpec, arrays: Sequence[Array]) -> PolicySpec:
    """A cloning spec with these arrays in the place of its own; `()` removes them. Any other spec stays as it is."""
    if not isinstance(spec.policy_class, CloneFactory):
        return spec
    return replace(spec, policy_class=CloneFactory(spec.policy_class.pickled, arrays))


def pickled(policy: Policy) -> bytes:
    return _dumps(policy, _pickler_for(policy))


def _dumps(policy: Policy, pickler: type[pickling.Pickler]) -> bytes:
    try:
        return pickling.dumps(policy, pickler)
    except Exception as error:
        raise OptionTypeError(
            f"policy: each worker needs a copy of this {type(policy).__name__}, but it cannot be pickled ({error}). "
            "Pass its class or a factory instead."
        ) from error


def _pickler_for(policy: Policy) -> type[pickling.Pickler]:
    if sys.modules.get("torch") is None:
        return pickling.Pickler
    from headrace.policies.torch.copying import CpuPickler, ModulePickler

    # Only a TorchPolicy is moved to the CPU. A policy of the user's may keep its device's name in an attribute.
    return CpuPickler if as_torch_policy(policy) else ModulePickler


def clone(policy: Policy, seed: int) -> Policy:
    """What a worker would get of this instance, seeded."""
    twin: Policy = pickle.loads(pickled(policy))
    seed_policy(twin, seed)
    return twin


def may_share(spec: PolicySpec) -> bool:
    """Whether its factory may return an object that exists already."""
    return isinstance(spec.policy_class, FunctionType | partial)


def reference(value: _Value) -> Callable[[], _Value | None]:
    """A weak reference if the value's class allows one, so that a league's snapshots do not all stay in memory."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def unshared(spec: PolicySpec, *own: Policy | None) -> PolicySpec:
    """A spec whose factory clones its result if that is one of the `own` policies, or wraps the same module."""
    owned = [reference(getattr(policy, "module", policy)) for policy in own if policy is not None]
    factory = spec.policy_class
    if not owned or factory is None or not may_share(spec):
        return spec

    def make(observation_space: Space, action_space: Space, config: Config) -> Policy:
        built = factory(observation_space, action_space, config)
        shared = any(getattr(built, "module", built) is other() for other in owned)
        return clone_factory(built)(observation_space, action_space, {}) if shared else built

    return replace(spec, policy_class=make)


def as_torch_policy(policy: Policy) -> "TorchPolicy | None":
    if sys.modules.get("torch") is None:  # Then it is no TorchPolicy, and torch need not be imported to see that.
        return None
    from headrace.policies.torch.policy import TorchPolicy

    return policy if isinstance(policy, TorchPolicy) else None
