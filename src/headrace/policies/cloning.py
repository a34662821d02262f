"""Copies of policy instances, so that no two owners share one."""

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

_Held = TypeVar("_Held")

_SMALLEST_APART_BYTES = 1024


class _Loader(pickle.Unpickler):
    def __init__(self, pickled: bytes, arrays: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = [np.array(array) for array in arrays]

    def persistent_load(self, number: int) -> Array:
        return self._arrays[number]


class CloneFactory:
    """A factory that makes copies of an instance as it was.

    The instance's large arrays are kept apart from its pickle, so that a PolicyMap can put them on disk.
    """

    def __init__(self, pickled: bytes, arrays: Sequence[Array]) -> None:
        self.pickled = pickled
        self.arrays = arrays

    def __call__(self, observation_space: Space, action_space: Space, config: Config) -> Policy:
        policy: Policy = _Loader(self.pickled, self.arrays).load()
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
    arrays.clear()  # The class above lives until the next garbage collection, and must not keep them that long.
    return made


def with_arrays(spec: PolicySpec, arrays: Sequence[Array]) -> PolicySpec:
    """A copy's spec with its arrays put back, or with `()` taken out. Any other spec stays as it is."""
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

    # A policy of the user's may note elsewhere which device its tensors are on.
    return CpuPickler if as_torch_policy(policy) else ModulePickler


def clone(policy: Policy, seed: int) -> Policy:
    """What a worker would get of this instance, seeded."""
    twin: Policy = pickle.loads(pickled(policy))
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
        return clone_factory(built)(observation_space, action_space, {}) if shared else built

    return replace(spec, policy_class=make)


def as_torch_policy(policy: Policy) -> "TorchPolicy | None":
    if sys.modules.get("torch") is None:  # Then it is no TorchPolicy, and torch need not be imported to see that.
        return None
    from headrace.policies.torch.policy import TorchPolicy

    return policy if isinstance(policy, TorchPolicy) else None
