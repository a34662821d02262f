"""Environment variables: those of Headrace's actors, and keeping the user's as they were."""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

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


def import_ray() -> None:
    """Imports Ray without keeping the variable that it sets. Call it before importing a module that needs Ray."""
    with restored("RAY_CLIENT_MODE"):
        importlib.import_module("ray")
