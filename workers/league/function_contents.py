"""Finds what a mapping function holds and reads: its strategies, its random generators, and values in modules.

Pickle does the walking. But it writes a function or class of an importable module as its name alone, so in a worker
that code would read the worker's own import. The values that the code names are therefore sent along, and are put in
their places in the worker.
"""

import dis
import enum
import importlib
import inspect
import io
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Container
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.process import pickling
from headrace.core.process.code_names import with_inner
from headrace.policies.strategy import ReportingList, StrategySpec

_DEEPEST = 6
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_MOST_ITEMS_OF_SMALL = 64
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Item(NamedTuple):
    """A key or an index in a `ModuleValue.path`. The path's plain strings are names of attributes."""

    key: object


class ModuleValue(NamedTuple):
    """A value, and the place where a worker puts it."""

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


class FunctionContents(NamedTuple):
    module_values: list[ModuleValue]
    generators: list[object]
    strategies: list[StrategySpec]
    """One entry for each reference to a strategy, in the order of pickling."""
    bulky: list[object]
    """Its arrays and long containers, which take most of the time of a search."""
    error: str | None
    """Why the function itself cannot be pickled."""


def contents_of(function: object, skipped: Container[int] = ()) -> FunctionContents:
    """Covers the function, the helpers that it calls, and the methods of the objects that it holds.

    It does not look into the bulky values whose `id` is in `skipped`.
    """
    return _Search(function, skipped).run()


class MappingPickler(pickling.Pickler):
    """Notes the code, generators and strategies that it pickles. It writes a strategy's lists as their tokens."""

    def __init__(self, file: io.BytesIO, skipped: Container[int] = (), **options: object) -> None:
        super().__init__(file, **options)
        self._skipped = skipped
        self.bulky: list[object] = []
        self.code: list[tuple[object, bool]] = []
        """Each function and class, and whether it is written as a name that the reader imports."""
        self.generators: list[object] = []
        self.strategies: list[StrategySpec] = []
        self.lists: dict[int, ReportingList] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Unlike `reducer_override`, this is called for every reference to an object."""
        kind = type(value)  # `isinstance` would run the code of a proxy's `__class__`.
        if kind is ReportingList:
            self.lists[value.token] = value
            return int(value.token)
        if issubclass(kind, StrategySpec):
            self.strategies.append(value)
        elif id(value) in self._skipped:
            self.bulky.append(value)
            return 0
        elif issubclass(kind, _CONTAINERS) and len(value) > _MOST_ITEMS_OF_SMALL:
            self.bulky.append(value)
        return None

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType | type):
            self.code.append((value, reduced is NotImplemented))
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif hasattr(type(value), "__dlpack__"):  # An array of any library.
            self.bulky.append(value)
        elif callable(value):
            wrapped = inspect.getattr_static(value, "__wrapped__", None)  # As `functools.cache` has.
            if wrapped:
                self.code.append((wrapped, True))
        return reduced


class _Search:
    def __init__(self, function: object, skipped: Container[int]) -> None:
        self._function = function
        self._skipped = skipped
        self._own_package = _module_of(function).partition(".")[0]
        self._values: list[ModuleValue] = []
        self._generators: dict[int, object] = {}
        self._strategies: list[StrategySpec] = []
        self._bulky: list[object] = []
        self._names = {"__call__"}
        """Every name in the code that was read so far. Any of them may be an attribute of any of the `_owners`."""
        self._owners: list[ModuleType | type] = []
        self._seen: dict[int, object] = {}
        self._taken: set[tuple[int, str]] = set()

    def run(self) -> FunctionContents:
        error = self._look_into(self._function)
        num_taken = -1
        while num_taken != len(self._taken):  # Each value that is taken may lead to more names and owners.
            num_taken = len(self._taken)
            for owner in self._owners:
                for name in list(vars(owner)):
                    if name in self._names or (isinstance(owner, type) and _is_special(name)):
                        self._take(owner, name)
        return FunctionContents(self._values, list(self._generators.values()), self._strategies, self._bulky, error)

    def _is_users(self, module_name: str) -> bool:
        """Whether the module's globals are sent. An installed package's are only if it has to do with the league."""
        package = module_name.partition(".")[0]
        if package in sys.stdlib_module_names:
            return False
        if package == self._own_package:
            return True
        if package == "headrace":
            return False
        module = sys.modules.get(module_name)
        if not _is_installed(getattr(module, "__file__", None) or ""):
            return True
        return any(map(_can_give_strategies, list(vars(module).values())))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _look_into(self, value: object) -> str | None:
        """Notes what a value holds, and follows the code in it. If it cannot be pickled, returns the reason."""
        # With a `buffer_callback`, NumPy's arrays are not copied.
        pickler = MappingPickler(io.BytesIO(), self._skipped, protocol=5, buffer_callback=lambda buffer: False)
        try:
            pickler.dump(value)
        except Exception as error:  # Pickling runs the value's own code, which may raise anything.
            return repr(error)
        self._bulky += pickler.bulky
        self._generators |= {id(generator): generator for generator in pickler.generators}
        self._strategies += pickler.strategies
        for code, is_imported in pickler.code:
            self._follow(code, is_imported)
        return None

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
        if is_imported:  # A decorator's wrapper, even from a library, leads to the user's function.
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
            return  # The function is pickled by value, with its globals and defaults.
        for name in sorted(read & vars(module).keys()):
            self._take(module, name)
        if _is_found_by_name(function, module):
            for name in ("__defaults__", "__kwdefaults__"):
                defaults = getattr(function, name)
                if defaults and self._look_into(defaults) is None:
                    self._values.append(ModuleValue(function, (name,), defaults))

    def _take(self, owner: ModuleType | type, name: str) -> None:
        if (id(owner), name) in self._taken:
            return
        self._taken.add((id(owner), name))
        value = vars(owner)[name]
        if isinstance(value, ModuleType):
            self._follow(value, True)
        elif isinstance(owner, type) and hasattr(type(value), "__get__"):
            self._follow(_function_of(value), True)
        elif not _is_special(name) and not isinstance(owner, enum.EnumMeta):
            self._send(owner if isinstance(owner, type) else owner.__name__, (name,), value)

    def _send(self, owner: str | type, path: tuple[str | Item, ...], value: object) -> None:
        """A value that cannot be pickled is sent part by part. The worker keeps its own locks and open files."""
        if self._look_into(value) is None:
            self._values.append(ModuleValue(owner, path, value))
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


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


@lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    path = Path(file)
    return "site-packages" in path.parts or "dist-packages" in path.parts or path.is_relative_to(_STANDARD_LIBRARY)


def _can_give_strategies(value: object) -> bool:
    """Whether a module's global is Headrace itself, the class StrategySpec, or a strategy."""
    return value is sys.modules["headrace"] or value is StrategySpec or issubclass(type(value), StrategySpec)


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


@lru_cache(maxsize=1024)
def _names_in(outer: CodeType) -> tuple[set[str], set[str]]:
    """Returns the code's names and string constants, which may all name attributes, and the globals that it reads."""
    names: set[str] = set()
    read: set[str] = set()
    for code in with_inner(outer):
        names.update(code.co_names)
        names.update(constant for constant in code.co_consts if isinstance(constant, str))
        read.update(step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return names, names if "globals" in read else read


@lru_cache(maxsize=1024)
def _imported_names(outer: CodeType) -> list[str]:
    steps = [step for code in with_inner(outer) for step in dis.get_instructions(code)]
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]


def _imports(function: FunctionType) -> list[ModuleType]:
    """The loaded modules that `import` statements in the function may name, whether absolute or relative."""
    named = _imported_names(function.__code__)
    package = function.__globals__.get("__package__") or ""
    candidates = [*named, *(f"{package}.{name}".strip(".") for name in named)]
    return [sys.modules[name] for name in candidates if name in sys.modules]
