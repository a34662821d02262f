"""Classes by name. A stored name is looked up among known classes, and never imported."""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from headrace.core.errors import OptionTypeError, StorageError

# Stored under their public names, which outlast any move between modules.
_OWN = {
    "headrace.MLPPolicy": "mlp",
    "headrace.RandomPolicy": "random_policy",
    "headrace.TorchPolicy": "torch.policy",
    "headrace.connectors.ClipActions": "connectors.actions",
    "headrace.connectors.RescaleActions": "connectors.actions",
    "headrace.connectors.FlattenObservations": "connectors.observations",
    "headrace.connectors.NormalizeObservations": "connectors.observations",
    "headrace.connectors.PreviousActionAndReward": "connectors.observations",
    "headrace.connectors.StackFrames": "connectors.observations",
}
_PUBLIC = {f"headrace.policies.{module}:{name.rpartition('.')[2]}": name for name, module in _OWN.items()}
_SCRIPTS = {"__main__", "__mp_main__"}


def is_nameable(value: Any) -> bool:
    return isinstance(value, type) or (inspect.isfunction(value) and value.__name__ != "<lambda>")


def name_of(value: Any) -> str:
    name = f"{value.__module__}:{value.__qualname__}"
    return _PUBLIC.get(name, name)


@dataclass(frozen=True)
class Unloaded:
    """Stands for a class or connector that a checkpoint names and the caller did not give."""

    name: str
    arguments: Any = None
    """A connector's; None for a class."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StorageError(
            f"{self.name!r} is not one of Headrace's own classes, and nothing is imported on a checkpoint's word. "
            "Import it yourself and pass it in policy_classes=[...]."
        )


class KnownClasses:
    """Headrace's own classes and the caller's. Unless `strict`, any other name gives an `Unloaded`."""

    def __init__(self, policy_classes: Iterable[Any] | Mapping[str, Any] = (), *, strict: bool = True) -> None:
        if isinstance(policy_classes, str) or not isinstance(policy_classes, Iterable):
            raise OptionTypeError(f"policy_classes must be a list of classes, not {policy_classes!r}.")
        self._strict = strict
        self._given = dict(policy_classes) if isinstance(policy_classes, Mapping) else {}
        for given in list(self._given.values() or policy_classes):
            if not is_nameable(given):
                raise OptionTypeError(f"policy_classes holds classes and named functions, not {given!r}.")
            self._given.setdefault(name_of(given), given)

    def find(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        if name in _OWN:
            return getattr(importlib.import_module(f"headrace.policies.{_OWN[name]}"), name.rpartition(".")[2])
        # A script's module is `__main__` only while it is the one being run.
        module, _, qualified = name.partition(":")
        alike = {
            given
            for given in self._given.values()
            if given.__name__ == qualified.rpartition(".")[2] and _SCRIPTS & {module, given.__module__}
        }
        if len(alike) == 1:
            return alike.pop()
        return Unloaded(name)() if self._strict else Unloaded(name)
