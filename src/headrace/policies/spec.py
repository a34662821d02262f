"""PolicySpec: all that it takes to build a policy again."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeAlias

import gymnasium

from headrace.core.checks import flag
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Policy, PolicyFactory
from headrace.core.spaces.values import Space
from headrace.policies import devices
from headrace.policies.calling import check_is_policy, validate_policy_id
from headrace.policies.connectors.chain import Connectors, connectors_of
from headrace.policies.storage.class_names import ClassList, KnownClasses
from headrace.policies.storage.config_encoding import decode_config, describe_connector, encode_config
from headrace.policies.storage.encoding import reading

Config: TypeAlias = Mapping[str, object]

_rebuilding: ContextVar["PolicySpec | None"] = ContextVar("headrace_rebuilding", default=None)


@dataclass
class PolicySpec:
    """All that it takes to build a policy. Given to a stream or a worker, what is None is taken from there.

    Args:
        policy_class: A class or factory that takes `(observation_space, action_space, config)`. A checkpoint needs a
            class or a named function. A stream takes None for `RandomPolicy`.
        observation_space: The env's own, before any connectors.
        action_space: The env's own too.
        config: The policy's config. A stream merges it over its `policy_config`.
    """

    policy_class: PolicyFactory | None = None
    observation_space: Space | Any = None
    action_space: Space | Any = None
    config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.policy_class is not None and not callable(self.policy_class):
            raise OptionTypeError(f"policy_class must be a class or a factory, not {self.policy_class!r}.")
        if not isinstance(self.config, Mapping | None):
            raise OptionTypeError(f"config must be a dict, not {self.config!r}.")

    def serialize(self) -> dict[str, Any]:
        """The four fields as data that `json.dumps` takes. Classes become names.

        The config may hold plain data, arrays, spaces, classes, named functions and connectors. Anything else is a
        `StorageError` that says where it is.
        """
        return {field.name: encode_config(getattr(self, field.name), field.name) for field in fields(PolicySpec)}

    @classmethod
    def deserialize(cls, data: Mapping[str, Any], policy_classes: ClassList | KnownClasses = ()) -> Self:
        """Undoes `serialize`. Names are looked up among Headrace's own classes and `policy_classes`, never imported.

        An unknown name, or damaged data, is a `StorageError`.
        """
        known = policy_classes if isinstance(policy_classes, KnownClasses) else KnownClasses(policy_classes)
        with reading("The policy's spec"):
            return cls(**{field.name: decode_config(data[field.name], known) for field in fields(PolicySpec)})


PolicyLike: TypeAlias = Policy | PolicyFactory | PolicySpec | None
"""What `policy=` takes. None stands for RandomPolicy."""


def spec_of(policy: Policy) -> PolicySpec | None:
    spec = getattr(policy, "policy_spec", None)
    return spec if isinstance(spec, PolicySpec) else None


def should_explore(policy: Policy, given: object) -> bool:
    """`given`, or for None the "explore" in the policy's config, else True. 0, 1 and NumPy's booleans will do."""
    if given is None:
        config = (spec_of(policy) or PolicySpec()).config or {}
        given = config.get("explore", getattr(policy, "default_explore", True))
    return bool(given) if given in (True, False, None) else flag("explore", given)


def can_build(factory: PolicyFactory) -> bool:
    """False for a subclass whose constructor takes other arguments than the one that noted the spec."""
    try:
        inspect.signature(factory).bind(None, None, None)
    except TypeError:
        return False
    except ValueError:  # It has no signature to read.
        return True
    return True


def check_storable(policy_id: str, policy: Policy, given: PolicySpec | None = None) -> None:
    """Refuses to store a policy that could not come back, or would with connectors that it never ran."""
    validate_policy_id(policy_id)
    check_is_policy(policy, f"Policy {policy_id!r}")
    if not isinstance(spec := given or spec_of(policy), PolicySpec):
        return
    if isinstance(spec.policy_class, type) and not can_build(spec.policy_class):
        raise OptionError(
            f"Policy {policy_id!r} could not be built again: {spec.policy_class.__name__} "
            "must take the arguments (observation_space, action_space, config)."
        )
    if listed_connectors(spec) and connectors_of(policy) is None:
        raise OptionError(
            f"The spec of policy {policy_id!r} lists connectors, but the policy was built without them. "
            "Build it with create_policy_for_framework()."
        )


def own_spec(policy: Policy, observation_space: Space, action_space: Space, config: Config | None) -> PolicySpec:
    """The spec of a policy whose constructor was given these arguments."""
    if not isinstance(action_space, gymnasium.Space):
        raise OptionTypeError(f"action_space must be a Gymnasium space, not {action_space!r}.")
    config = merge_configs(config)
    wanted = _rebuilding.get()
    if wanted is not None and wanted.policy_class is type(policy):
        listed = list(listed_connectors(wanted))
        if _described(config.get("connectors") or ()) != _described(listed):
            raise OptionError(
                f"{type(policy).__name__} brings its own connectors, and its config lists others: {listed}. Take them "
                "out of the config, or add them in the constructor too."
            )
        config["connectors"] = listed
    return PolicySpec(type(policy), observation_space, action_space, config)


@contextmanager
def rebuilding(spec: PolicySpec) -> Iterator[None]:
    """For a subclass of a shipped policy that adds connectors in its constructor.

    Its spec lists those already. Inside this block the shipped constructor takes the spec's list, so that none is
    added twice, and refuses a subclass that passes it any other connectors.
    """
    token = _rebuilding.set(spec)
    try:
        yield
    finally:
        _rebuilding.reset(token)


def _described(connectors: Sequence[object]) -> set[str]:
    return {repr(describe_connector(connector)) for connector in connectors}


def without_device(spec: PolicySpec) -> PolicySpec:
    """A TorchPolicy's spec as it is stored, since it must also open where that device is absent."""
    return replace(spec, config={key: value for key, value in (spec.config or {}).items() if key != "device"})


def for_actor(spec: PolicySpec, num_gpus: float) -> PolicySpec:
    """The spec with device names that are right in a Ray actor that asked for `num_gpus`."""
    return replace(spec, config=devices.for_actor(spec.config, num_gpus)) if spec.config else spec


def listed_connectors(spec: PolicySpec | None) -> Sequence[object]:
    """The "connectors" in its config, as the user gave them. `Connectors` checks them."""
    return (spec.config.get("connectors") if spec and spec.config else None) or ()


def connectors_for(spec: PolicySpec) -> tuple[Connectors | None, Space, Space]:
    """The connectors that a spec's config asks for, if any, and the spaces that the policy then sees."""
    if not (listed := listed_connectors(spec)):
        return None, spec.observation_space, spec.action_space
    connectors = Connectors(listed, spec.observation_space, spec.action_space)
    return connectors, connectors.observation_space, connectors.action_space


def merge_configs(*configs: Config | None) -> dict[str, Any]:
    """Merges dicts at every depth, later over earlier. Dicts and lists are copied; other values are shared."""
    merged: dict[str, Any] = {}
    for config in configs:
        if not isinstance(config, Mapping | None):
            raise OptionTypeError(f"A config must be a dict, not {config!r}.")
        for key, value in (config or {}).items():
            if isinstance(value, dict) and isinstance(merged.get(key), dict):
                merged[key] = merge_configs(merged[key], value)
            else:
                merged[key] = _copied(value)
    return merged


def _copied(value: object) -> object:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
