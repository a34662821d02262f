"""Finds hooks and layers that were put into a TorchPolicy's module after it was built, which no checkpoint holds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from headrace.core.errors import OptionError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Policy
from headrace.core.nest import Array
from headrace.policies.building import create
from headrace.policies.calling import close_policy
from headrace.policies.cloning import as_torch_policy, unshared
from headrace.policies.spec import PolicySpec, can_build, spec_of
from headrace.policies.state import live_state, restore_policy_state
from headrace.policies.worker_specs import with_weight_dtypes

if TYPE_CHECKING:
    from torch import nn

_TOLERANCE = 1e-4


def code_of(module: "nn.Module") -> dict[str, str]:
    """An outline of each layer's code, by its dotted name."""
    return {path or "the module itself": _outline(part) for path, part in module.named_modules()}


def _outline(part: "nn.Module") -> str:
    hooks = len(part._forward_pre_hooks), len(part._forward_hooks)  # noqa: SLF001 (torch has no public way to ask)
    functions = sorted(name for name, value in vars(part).items() if callable(value))
    return f"{type(part).__qualname__} {hooks} {[(name, _name(vars(part)[name])) for name in functions]}"


def _name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def changed_since(module: "nn.Module", earlier: Mapping[str, str]) -> list[str]:
    """The layers that were added, removed, replaced or hooked since `code_of` gave `earlier`."""
    now = code_of(module)
    return [path for path in {**earlier, **now} if now.get(path) != earlier.get(path)]


def has_changed_layers(policy: Policy) -> bool:
    """True even for a hook that does not change the outputs."""
    found = as_torch_policy(policy)
    return found is not None and bool(found.changed_layers())


def layers_lost(policy: Policy, given: PolicySpec | None = None) -> list[str]:
    """The changed layers, if the policy would act differently when rebuilt from its spec and state. Else none."""
    found = as_torch_policy(policy)
    spec = given or spec_of(policy)
    if found is None or spec is None or spec.policy_class is None or not can_build(spec.policy_class):
        return []
    changed = found.changed_layers()
    if not changed:
        return []
    # With a seed, building it leaves torch's global generator alone.
    twin = create(DEFAULT_POLICY_ID, unshared(with_weight_dtypes(spec, policy), policy), seed=0)
    try:
        restore_policy_state(twin, live_state(policy))
        rebuilt = as_torch_policy(twin)
        return [] if rebuilt and _are_alike(found.example_outputs(), rebuilt.example_outputs()) else changed
    except OptionError:  # The rebuilt policy's weights have other names or shapes.
        return changed
    finally:
        close_policy(twin)


def _are_alike(ours: list[Array], theirs: list[Array]) -> bool:
    from headrace.policies.torch.tensors import differing_rows

    return len(ours) == len(theirs) and not differing_rows(ours, theirs, _TOLERANCE).any()
