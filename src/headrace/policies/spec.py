"""PolicySpec: all that it takes to build a policy again."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from headrace.core.errors import OptionTypeError
from headrace.policies.spaces import Space, check_space
from headrace.policies.storage.config_encoding import decode_config, encode_config
from headrace.policies.storage.encoding import reading
from headrace.policies.storage.names import KnownClasses


@dataclass
class PolicySpec:
    """A class or factory, the environment's own spaces, and a config."""

    policy_class: Any = None
    observation_space: Any = None
    action_space: Any = None
    config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.policy_class is not None and not callable(self.policy_class):
            raise OptionTypeError(f"policy_class must be a class or a factory, not {self.policy_class!r}.")
        if not isinstance(self.config, Mapping | None):
            raise OptionTypeError(f"config must be a dict, not {self.config!r}.")

    def serialize(self) -> dict[str, Any]:
        """Data that `json.dumps` takes. Classes become names."""
        return {field.name: encode_config(getattr(self, field.name), field.name) for field in fields(PolicySpec)}

    @classmethod
    def deserialize(cls, data: Mapping[str, Any], policy_classes: Iterable[Any] | KnownClasses = ()) -> Self:
        """Names are looked up among Headrace's own classes and `policy_classes`, and never imported."""
        known = policy_classes if isinstance(policy_classes, KnownClasses) else KnownClasses(policy_classes)
        with reading("The policy's spec"):
            return cls(**{field.name: decode_config(data[field.name], known) for field in fields(PolicySpec)})


def spec_of(policy: Any) -> PolicySpec | None:
    spec = getattr(policy, "policy_spec", None)
    return spec if isinstance(spec, PolicySpec) else None


def can_build(spec: PolicySpec) -> bool:
    """False for a subclass whose constructor takes other arguments than the one that noted the spec."""
    try:
        inspect.signature(spec.policy_class).bind(None, None, None)
    except TypeError:
        return False
    except ValueError:  # It has no signature to read.
        return True
    return True


def own_spec(policy: Any, observation_space: Space, action_space: Space, config: Any) -> PolicySpec:
    """The spec of a policy whose constructor was given these arguments."""
    check_space("action_space", action_space)
    return PolicySpec(type(policy), observation_space, action_space, merge_configs(config))


def merge_configs(*configs: Mapping[str, Any] | None) -> dict[str, Any]:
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


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
