"""Chooses the spec, clone or compiled form from which a worker or an inference server builds its policy."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.core.codec.blobs import portable
from headrace.core.errors import OptionError, OptionTypeError, StorageError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Policy, PolicyFactory
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space
from headrace.policies.building import create
from headrace.policies.calling import close_policy
from headrace.policies.cloning import CloneFactory, as_torch_policy, clone_factory, unshared
from headrace.policies.spec import (
    PolicyLike,
    PolicySpec,
    can_build,
    for_actor,
    listed_connectors,
    spec_of,
    without_device,
)
from headrace.policies.state import drawn_values, live_state, module_attributes, policy_state, restore_policy_state
from headrace.policies.storage.class_names import name_of
from headrace.policies.torch.compiling.compiled_policy import CompiledFactory, CompiledPolicy

# For a second build that is compared with the learner's policy, which is never built with this seed.
_SEED_OF_TWIN = 2**31 - 1


def with_weight_dtypes(spec: PolicySpec, policy: Policy) -> PolicySpec:
    """Adds `weight_dtypes` to the spec of a TorchPolicy whose module was cast after it was built."""
    torch_policy = as_torch_policy(policy)
    if torch_policy is None:
        return spec
    dtypes = torch_policy.weight_dtypes()
    config = spec.config or {}
    if dtypes == config.get("weight_dtypes", {}):
        return spec
    return replace(spec, config={**config, "weight_dtypes": dtypes})


def rebuilding_spec(policy: Policy, spaces: tuple[Space, Space]) -> PolicySpec:
    """For a policy that was built from a class or factory: its own spec if that can build it, else one that clones."""
    spec = spec_of(policy) or PolicySpec(None, *spaces)
    return with_weight_dtypes(spec, policy) if _builds(spec) else cloning_spec(policy, spec)


def cloning_spec(policy: Policy, own: PolicySpec) -> PolicySpec:
    """For an instance: a spec that makes clones of it as it is now. `own` has its spaces, and any class and config.

    If the instance cannot be cloned, the result is `own`, provided that `own` builds the same policy.
    """
    device = (own.config or {}).get("device")
    is_torch = as_torch_policy(policy) is not None
    if device not in (None, "cpu") and not is_torch and _builds(own):
        return _in_place_of_a_copy(policy, own, f"a copy cannot be moved from device {device!r}")
    try:
        factory = clone_factory(policy)
    except OptionTypeError as error:
        if not _builds(own):
            raise
        return _in_place_of_a_copy(policy, own, f"it cannot be pickled ({error.__cause__})")
    return replace(own, policy_class=factory, config={"device": device} if is_torch and device is not None else None)


def for_another_device(spec: PolicySpec, policy: Policy) -> PolicySpec:
    """A spec whose policy follows `config["device"]`. Of clones, only a TorchPolicy's does, so others are rebuilt."""
    own = spec_of(policy)
    if not isinstance(spec.policy_class, CloneFactory) or as_torch_policy(policy) or own is None or not _builds(own):
        return spec
    return _in_place_of_a_copy(policy, own, "a copy cannot be moved to another device")


def _builds(spec: PolicySpec) -> bool:
    return spec.policy_class is not None and can_build(spec.policy_class)


def _in_place_of_a_copy(policy: Policy, own: PolicySpec, reason: str) -> PolicySpec:
    """Returns `own`, after checking that it builds a policy with the same settings once that has `policy`'s state."""
    spec = with_weight_dtypes(own, policy)
    twin = create(DEFAULT_POLICY_ID, unshared(for_actor(spec, num_gpus=0), policy))
    try:
        restore_policy_state(twin, live_state(policy))
        rebuilt = _settings(twin)
        lost = [name for name, value in _settings(policy).items() if rebuilt.get(name) != value]
    finally:
        close_policy(twin)
    if lost:
        raise OptionError(
            f"This {type(policy).__name__} must be built again from its spec, since {reason}, but then its attributes "
            f"{lost} would differ. Put them in its config, or in get_state() and set_state()."
        )
    return spec


def _settings(policy: Policy) -> dict[str, bytes]:
    """Its public floats, flags and arrays. Integers and strings are left out: seeds and ids differ between copies."""
    attributes = vars(policy) if hasattr(policy, "__dict__") else {}
    return {
        name: np.asarray(value).tobytes()
        for name, value in attributes.items()
        if isinstance(value, float | bool | np.floating | np.ndarray) and not name.startswith("_")
    }


class PackedPolicy(NamedTuple):
    """A policy as it travels to a worker."""

    spec: PolicySpec
    state: Nest

    def __reduce__(self) -> tuple[object, ...]:
        return PackedPolicy, (self.spec, portable(self.state))  # The worker may lack the learner's GPU.


def pack(policy: Policy, spec: PolicySpec) -> PackedPolicy:
    return PackedPolicy(spec, policy_state(policy))


def for_workers(given: PolicyLike, own: Policy) -> PolicyLike:
    """What a worker gets as `policy=`, where the learner made `own` from `given`.

    That is `given`, with two exceptions. In both, the worker must not get `policy_config`.

    - If `own` is to be compiled, it is a `CompiledPolicy`. Compiling is slow, so keep the result for later workers.
    - If the module's constructor draws values at random, it is a spec that builds a module with the learner's values.
    """
    factory = _compiled_factory(own)
    if factory is not None:
        compiled = CompiledPolicy(factory.graph, factory.head, factory.connectors)
        compiled.set_weights(own.get_weights())
        return compiled
    spec = spec_of(own)
    if spec is None or given is own:
        return given
    drawn = _drawn_by(own, spec)
    if not drawn:
        return given
    factory_given = given.policy_class if isinstance(given, PolicySpec) else given
    # A factory may have changed the policy after building it, and the policy's own spec would not repeat that.
    return _built_with(drawn, spec) if factory_given is spec.policy_class else cloning_spec(own, spec)


def for_weights_alone(spec: PolicySpec, own: Policy) -> PolicySpec:
    """The spec for a process that gets the weights of `own`, but not its whole state."""
    if isinstance(spec.policy_class, CloneFactory | CompiledFactory) or not module_attributes(own):
        return spec
    if name_of(type(own)) == "headrace.TorchPolicy":
        return cloning_spec(own, spec)
    drawn = _drawn_by(own, spec)  # A subclass is not cloned, since its constructor may read the config.
    return _built_with(drawn, spec) if drawn else spec


def _drawn_by(own: Policy, spec: PolicySpec) -> dict[str, object]:
    """The values outside the weights of a TorchPolicy's module that differ when it is built with another seed."""
    found = as_torch_policy(own)
    if found is None or not _builds(spec) or not module_attributes(own):
        return {}
    from headrace.policies.torch.attributes import differing_values

    twin = create(
        DEFAULT_POLICY_ID, unshared(for_actor(with_weight_dtypes(spec, own), num_gpus=0), own), seed=_SEED_OF_TWIN
    )
    try:
        return differing_values(found.module, (as_torch_policy(twin) or found).module, drawn_values(own))
    finally:
        close_policy(twin)


def _built_with(attributes: dict[str, object], spec: PolicySpec) -> PolicySpec:
    """A spec that builds the policy and then sets these attributes. Unlike a clone, it sees its `worker_index`."""
    assert spec.policy_class is not None
    return replace(spec, policy_class=partial(_build_with, spec.policy_class, attributes))


def _build_with(factory: PolicyFactory, attributes: dict[str, object], *arguments: Any) -> Policy:
    from headrace.policies.torch.attributes import set_attributes

    policy = factory(*arguments)
    if found := as_torch_policy(policy):
        set_attributes(found.module, copy.deepcopy(attributes))
    return policy


def spec_for_workers(spec: PolicySpec, own: Policy) -> PolicySpec:
    """As `for_workers`, for a league's worker or an inference server, which gets the state or weights separately."""
    factory = _compiled_factory(own)
    if factory is None:
        noted = spec_of(own)
        listed = listed_connectors(noted)
        if noted and noted.policy_class is spec.policy_class and listed:
            return replace(spec, config={**(spec.config or {}), "connectors": listed})
        return spec
    config = {key: value for key, value in (spec.config or {}).items() if key in ("connectors", "seed")}
    if config.get("connectors"):  # The builder adds the config's connectors, so the factory must not.
        factory = replace(factory, connectors=None)
    return replace(spec, policy_class=replace(factory, stored_spec=_serialized_spec(own)), config=config)


def _serialized_spec(policy: Policy) -> dict[str, object] | None:
    """The policy's spec as a checkpoint holds it, or None if none could. That is an error only when someone saves."""
    spec = spec_of(policy)
    if spec is None or not (isinstance(spec.policy_class, type) and can_build(spec.policy_class)):
        return None
    if module_attributes(policy):  # The attributes are inside the graph, so a compiled policy's state lacks them.
        return None
    try:
        return without_device(with_weight_dtypes(spec, policy)).serialize()
    except StorageError:
        return None


def _compiled_factory(policy: Policy) -> CompiledFactory | None:
    torch_policy = as_torch_policy(policy)
    return torch_policy.compiled_factory() if torch_policy else None
