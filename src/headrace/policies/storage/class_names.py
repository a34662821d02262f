"""Classes by name. A stored name is looked up among known classes, and never imported."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn, TypeAlias, TypeGuard

from headrace import connectors
from headrace.core.errors import OptionTypeError, StorageError

Nameable: TypeAlias = Callable[..., object]
"""A class, or a function with a name."""
ClassList: TypeAlias = Iterable[Nameable] | Mapping[str, Nameable]

# Headrace's own classes are stored under their public names, which stay the same when a class moves to another module.
_OWN = dict.fromkeys(["MLPPolicy", "RandomPolicy", "TorchPolicy"], "headrace")
_OWN |= dict.fromkeys(connectors.__all__, "headrace.connectors")
_SCRIPTS = {"__main__", "__mp_main__"}


def is_nameable(value: object) -> TypeGuard[Nameable]:
    return isinstance(value, type) or (inspect.isfunction(value) and value.__name__ != "<lambda>")


def name_of(value: Nameable) -> str:
    module = value.__module__
    name = value.__qualname__
    return f"{_OWN[name]}.{name}" if name in _OWN and module.startswith("headrace.policies.") else f"{module}:{name}"


@dataclass(frozen=True)
class Unloaded:
    """Stands for a class or connector that a checkpoint names and the caller did not give."""

    name: str
    arguments: object = None
    """The arguments of a connector's constructor. None for a class."""

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise _not_given(self.name)


def _not_given(name: str) -> StorageError:
    return StorageError(
        f"{name!r} is not one of Headrace's own classes, and a name in a checkpoint is never imported. "
        "Import it yourself and pass it in policy_classes=[...]."
    )


class KnownClasses:
    """Headrace's own classes and the caller's. Unless `strict`, any other name gives an `Unloaded`."""

    def __init__(self, policy_classes: ClassList = (), *, strict: bool = True) -> None:
        if isinstance(policy_classes, str) or not isinstance(policy_classes, Iterable):
            raise OptionTypeError(f"policy_classes must be a list of classes, not {policy_classes!r}.")
        self._strict = strict
        self._given: dict[str, Nameable] = dict(policy_classes) if isinstance(policy_classes, Mapping) else {}
        for given in list(self._given.values() or policy_classes):
            if not is_nameable(given):
                raise OptionTypeError(f"policy_classes holds classes and named functions, not {given!r}.")
            self._given.setdefault(name_of(given), given)

    def find(self, name: str) -> object:
        if name in self._given:
            return self._given[name]
        package, _, own = name.rpartition(".")
        if _OWN.get(own) == package:
            return getattr(importlib.import_module(package), own)
        # A class from a script is in `__main__` when the script is run, and in another module when it is imported.
        module, _, qualified = name.partition(":")
        alike = {
            given
            for given in self._given.values()
            if given.__name__ == qualified.rpartition(".")[2] and _SCRIPTS & {module, given.__module__}
        }
        if len(alike) == 1:
            return alike.pop()
        if self._strict:
            raise _not_given(name)
        return Unloaded(name)
