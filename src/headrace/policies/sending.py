"""What stands for a policy on its way to a worker, an inference server or a file."""

from dataclasses import replace
from typing import NamedTuple

from headrace.core.errors import StorageError
from headrace.core.interfaces import Policy
from headrace.core.nest import Nest
from headrace.policies.compiled import CompiledFactory, CompiledPolicy
from headrace.policies.copies import as_torch_policy, copy_of
from headrace.policies.spaces import Space
from headrace.policies.spec import PolicyLike, PolicySpec, can_build, listed_connectors, spec_of, without_device
from headrace.policies.state import policy_state


def as_cast(spec: PolicySpec, policy: Policy) -> PolicySpec:
    """The spec with the `weight_dtypes` of a TorchPolicy whose module was cast after it was built. Others stay."""
    dtypes = found.weight_dtypes() if (found := as_torch_policy(policy)) else {}
    if dtypes == (spec.config or {}).get("weight_dtypes", {}):
        return spec
    return replace(spec, config={**(spec.config or {}), "weight_dtypes": dtypes}) if found else spec


def rebuilding_spec(policy: Policy, spaces: tuple[Space, Space]) -> PolicySpec:
    """The policy's own spec if that can build it again, else one that copies it."""
    spec = spec_of(policy) or PolicySpec(None, *spaces)
    if spec.policy_class is not None and can_build(spec.policy_class):
        return as_cast(spec, policy)
    return replace(spec, policy_class=copy_of(policy), config=None)


class PackedPolicy(NamedTuple):
    """A policy as it travels to a worker."""

    spec: PolicySpec
    state: Nest


def pack(policy: Policy, spec: PolicySpec) -> PackedPolicy:
    return PackedPolicy(spec, policy_state(policy))


def for_workers(given: PolicyLike, own: Policy) -> PolicyLike:
    """What a worker gets as `policy=`, where the learner made `own` from `given`.

    That is `given`, unless `own` is to be compiled. Then it is an instance, and `policy_config`, which may name torch's
    classes, must stay behind. Compiling is slow, so keep the answer for later workers.
    """
    if (factory := _compiled_factory(own)) is None:
        return given
    compiled = CompiledPolicy(factory.graph, factory.head, factory.connectors)
    compiled.set_weights(own.get_weights())
    return compiled


def spec_for_workers(spec: PolicySpec, own: Policy) -> PolicySpec:
    """As `for_workers`, for a league's worker or an inference server, which gets the state or weights apart."""
    if (factory := _compiled_factory(own)) is None:
        noted = spec_of(own)
        if noted and noted.policy_class is spec.policy_class and (listed := listed_connectors(noted)):
            return replace(spec, config={**(spec.config or {}), "connectors": listed})
        return spec
    config = {key: value for key, value in (spec.config or {}).items() if key in ("connectors", "seed")}
    if config.get("connectors"):  # Then the builder adds them.
        factory = replace(factory, connectors=None)
    return replace(spec, policy_class=replace(factory, stored_spec=_serialized_spec(own)), config=config)


def _serialized_spec(policy: Policy) -> dict[str, object] | None:
    """None where no checkpoint could hold it. That is an error only once someone saves."""
    spec = spec_of(policy)
    if spec is None or not (isinstance(spec.policy_class, type) and can_build(spec.policy_class)):
        return None
    try:
        return without_device(as_cast(spec, policy)).serialize()
    except StorageError:
        return None


def _compiled_factory(policy: Policy) -> CompiledFactory | None:
    return found.compiled_factory() if (found := as_torch_policy(policy)) else None
