"""Reaches an optional package that a user's callable may import, without importing it for everyone else."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


@contextmanager
def once_imported(name: str, callback: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls back at once if the module has been imported, and else when the code inside imports it."""
    if (module := sys.modules.get(name)) is not None:
        callback(module)
        yield
        return
    hook = _Hook(name, callback)
    sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        sys.meta_path.remove(hook)


class _Hook(MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._is_searching = False

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _CallingLoader(spec, spec.loader, self._callback)
        return spec


class _CallingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, callback: Callable[[ModuleType], None]) -> None:
        self._spec, self._loader, self._callback = spec, loader, callback

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader  # The package finds its data files through that one.
        self._loader.exec_module(module)
        self._callback(module)
