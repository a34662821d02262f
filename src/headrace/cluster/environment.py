"""Sets the environment variables of Headrace's actors, and leaves the user's as they were."""

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

_MATH_LIBRARIES = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM", "NUMEXPR_NUM")
# By default glibc gives a fragment's buffers back to the system, and faults them in again for the next one.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


def actor_environment(math_threads: int = 1) -> dict[str, str]:
    """The variables that Headrace's actors start with."""
    allocator = {name: os.environ.get(name, value) for name, value in _KEEP_FREED_MEMORY.items()}
    return allocator | {f"{library}_THREADS": str(math_threads) for library in _MATH_LIBRARIES}


@contextmanager
def restored(*names: str) -> Iterator[None]:
    """Restores these variables after the block. `mock.patch.dict` would also undo other threads' changes."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        _set(before)


@contextmanager
def setting(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets these variables for the length of the block. None unsets a variable."""
    with restored(*variables):
        _set(variables)
        yield


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class EnvironmentChanges(NamedTuple):
    """What a process has done to its environment variables and its working directory."""

    variables: Mapping[str, str | None] = {}
    """None for a variable that was unset."""
    directory: str | None = None

    def apply(self) -> None:
        _set(self.variables)
        if self.directory is not None:
            os.chdir(self.directory)


class EnvironmentSnapshot:
    """This process's environment variables and working directory, as a child that starts now inherits them."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self._directory = os.getcwd()

    def changes(self) -> EnvironmentChanges:
        names = self._variables.keys() | os.environ.keys()
        changed = {name: os.environ.get(name) for name in names if os.environ.get(name) != self._variables.get(name)}
        directory = os.getcwd()
        return EnvironmentChanges(changed, None if directory == self._directory else directory)

    def restore(self, names: Iterable[str]) -> None:
        _set({name: self._variables.get(name) for name in names})


def import_ray() -> None:
    """Imports Ray without keeping the variable that it sets. Call it before importing a module that needs Ray."""
    with restored("RAY_CLIENT_MODE"):
        importlib.import_module("ray")
