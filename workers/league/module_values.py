"""Takes along what a mapping function reads from its modules and classes.

A function or class of an importable module is pickled as its name alone, so in a worker it would read what that
worker's import made. The values that its code names are therefore sent with it, and put in their places there.
"""

import dis
import enum
import importlib
import inspect
import io
import random
import sys
import sysconfig
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.process import pickling
from headrace.core.process.code_names import with_inner

_DEEPEST = 6
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Item(NamedTuple):
    """A step on a path that is a key or an index. Any other is the name of an attribute."""

    key: object


class ModuleValue(NamedTuple):
    owner: str | type | FunctionType
    """The name of a module, or a class or function that workers import."""
    path: tuple[str | Item, ...]
    value: object

    def install(self) -> None:
        holder: Any = importlib.import_module(self.owner) if isinstance(self.owner, str) else self.owner
        *steps, last = self.path
        try:
            for step in steps:
                holder = holder[step.key] if isinstance(step, Item) else getattr(holder, step)
            if isinstance(last, Item):
                holder[last.key] = self.value
            elif steps:
                vars(holder)[last] = self.value
            else:
                setattr(holder, last, self.value)
        except (AttributeError, LookupError, TypeError) as error:
            raise OptionError(
                f"policy_mapping_fn reads {self.path[0]!r} of {self.owner!r}, which cannot be pickled whole, and a "
                f"worker's import has none like it to fill in ({error!r}). Make it when the module is imported."
            ) from error


class MappingValues(NamedTuple):
    """Pickle it together with the function, so that what they share stays shared."""

    values: Sequence[ModuleValue]
    generators: Sequence[np.random.Generator | np.random.RandomState | random.Random]

    def install(self, seeds: np.random.Generator) -> None:
        """The generators are seeded anew, or else all workers would pair their agents alike."""
        for value in self.values:
            value.install()
        for generator in self.generators:
            seed = int(seeds.integers(2**32))
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed)


def values_read_by(function: object) -> MappingValues:
    """As they are now: for the function, its helpers, and the methods of the objects that it leads to."""
    search = _Search(function)
    search.run()
    return MappingValues(search.values, list(search.generators.values()))


class _Sighting(pickling.Pickler):
    """Notes the code and the generators that a pickle holds."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda buffer: False)
        self.code: list[tuple[object, bool]] = []
        """Each function and class, and whether it is written as a name that the reader imports."""
        self.generators: list[Any] = []

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType | type):
            self.code.append((value, reduced is NotImplemented))
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif callable(value) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):  # As by `cache`.
            self.code.append((wrapped, True))
        return reduced


class _Search:
    def __init__(self, function: object) -> None:
        self.values: list[ModuleValue] = []
        self.generators: dict[int, Any] = {}
        self._packages = {_module_of(function).partition(".")[0]} - sys.stdlib_module_names
        self._names = {"__call__"}
        """Every name in the code that was read so far. Any of them may be an attribute of any of the `_owners`."""
        self._owners: list[ModuleType | type] = []
        self._seen: dict[int, object] = {}
        self._taken: set[tuple[int, str]] = set()
        self._look_into(function)

    def run(self) -> None:
        while True:
            before = len(self._taken)
            for owner in self._owners:
                for name in list(vars(owner)):
                    is_special_method = isinstance(owner, type) and name.startswith("__") and name.endswith("__")
                    if name in self._names or is_special_method:
                        self._take(owner, name)
            if len(self._taken) == before:
                return

    def _is_users(self, module_name: str) -> bool:
        """A library's globals are its own business, unless the function is part of that library."""
        package = module_name.partition(".")[0]
        if package in self._packages:
            return True
        if package == "headrace" or package in sys.stdlib_module_names:
            return False
        file = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
        is_installed = {"site-packages", "dist-packages"}.intersection(file.parts)
        return not is_installed and not file.is_relative_to(sysconfig.get_path("stdlib"))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _look_into(self, value: object) -> bool:
        """Follows the code in a value that is to be sent. False if it cannot be pickled."""
        pickler = _Sighting()
        try:
            pickler.dump(value)
        except Exception:  # Pickling runs the value's own code, which may raise anything.
            return False
        self.generators |= {id(generator): generator for generator in pickler.generators}
        for code, is_imported in pickler.code:
            self._follow(code, is_imported)
        return True

    def _follow(self, code: object, is_imported: bool) -> None:
        if isinstance(code, FunctionType):
            self._follow_function(code, is_imported)
        elif isinstance(code, ModuleType):
            if code.__name__ != "__main__" and self._is_users(code.__name__) and self._is_new(code):
                self._owners.append(code)
        elif isinstance(code, type) and is_imported:
            self._owners += [cls for cls in code.__mro__ if self._is_users(cls.__module__) and self._is_new(cls)]

    def _follow_function(self, function: FunctionType, is_imported: bool) -> None:
        if not self._is_new(function):
            return
        enclosed = _enclosed(function)
        if is_imported:  # A decorator, a library's too, holds the function that it wraps.
            for inner in enclosed:
                self._follow(inner, is_imported)
        module_name = function.__globals__.get("__name__", "")
        if not self._is_users(module_name):
            return
        names, read = _names_in(function.__code__)
        self._names |= names
        near = [*enclosed, *(function.__globals__.get(name) for name in read), *_imports(function)]
        for module in near:
            if isinstance(module, ModuleType):
                self._follow(module, True)
        module = sys.modules.get(module_name)
        if not is_imported or module is None or module_name == "__main__":
            return  # Its pickle holds its globals and its defaults.
        for name in sorted(read & vars(module).keys()):
            self._take(module, name)
        if _is_found_by_name(function, module):
            for name in ("__defaults__", "__kwdefaults__"):
                if (defaults := getattr(function, name)) and self._look_into(defaults):
                    self.values.append(ModuleValue(function, (name,), defaults))

    def _take(self, owner: ModuleType | type, name: str) -> None:
        if (id(owner), name) in self._taken:
            return
        self._taken.add((id(owner), name))
        value = vars(owner)[name]
        if isinstance(value, ModuleType):
            self._follow(value, True)
        elif isinstance(owner, type) and hasattr(type(value), "__get__"):
            self._follow(_function_of(value), True)
        elif (name.startswith("__") and name.endswith("__")) or isinstance(owner, enum.EnumMeta):
            return
        else:
            self._send(owner if isinstance(owner, type) else owner.__name__, (name,), value)

    def _send(self, owner: str | type, path: tuple[str | Item, ...], value: object) -> None:
        """What cannot be pickled goes part by part. A lock, a file or a library's object stays the worker's own."""
        if self._look_into(value):
            self.values.append(ModuleValue(owner, path, value))
        elif len(path) < _DEEPEST and self._is_new(value):
            for step, part in self._parts(value):
                self._send(owner, (*path, step), part)

    def _parts(self, value: object) -> list[tuple[str | Item, object]]:
        if isinstance(value, dict):
            return [(Item(key), item) for key, item in value.items()]
        if isinstance(value, list):
            return [(Item(index), item) for index, item in enumerate(value)]
        is_users = isinstance(value, SimpleNamespace) or self._is_users(type(value).__module__)
        if not is_users or not hasattr(value, "__dict__"):
            return []
        self._look_into(type(value))
        return list(vars(value).items())


def _module_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__module__", None) or ""


def _function_of(descriptor: object) -> object:
    if isinstance(descriptor, property):
        return descriptor.fget
    if isinstance(descriptor, cached_property):
        return descriptor.func
    if isinstance(descriptor, FunctionType):
        return descriptor
    return _function_of(descriptor.__wrapped__) if hasattr(descriptor, "__wrapped__") else None


def _enclosed(function: FunctionType) -> list[object]:
    found = []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    return found


def _is_found_by_name(function: FunctionType, module: ModuleType) -> bool:
    found: object = module
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _names_in(outer: CodeType) -> tuple[set[str], set[str]]:
    """All its names, with the strings that `getattr` might get, and those of the globals that it reads."""
    names: set[str] = set()
    read: set[str] = set()
    for code in with_inner(outer):
        names.update(code.co_names)
        names.update(constant for constant in code.co_consts if isinstance(constant, str))
        read.update(step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return names, names if "globals" in read else read


def _imports(function: FunctionType) -> list[ModuleType]:
    """The loaded modules that `import` statements in its body may name, be they absolute or relative."""
    codes = with_inner(function.__code__)
    named = [step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    package = function.__globals__.get("__package__") or ""
    candidates = [*named, *(f"{package}.{name}".strip(".") for name in named)]
    return [sys.modules[name] for name in candidates if name in sys.modules]
