"""cloudpickle, made safe to load in the process that wrote it.

cloudpickle writes a script's classes by value. Loading one where it came from finds the user's own class, and replaces
its methods with copies that read a frozen copy of the script's globals.
"""

import inspect
import io
import operator
import pickle
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import NamedTuple

import cloudpickle

from headrace.core.errors import WorkerError

_originals: weakref.WeakSet[type] = weakref.WeakSet()
_WITH_SETTER = 6  # The length of a `__reduce__` value that ends in a function to set the state.


def _fill_unless_original(fill: Callable[[type, object], object], cls: type, state: object) -> None:
    if cls not in _originals:
        fill(cls, state)


def uncompiled(value: object) -> tuple[object, ...] | None:
    """Writes a function from `torch.compile`, which cannot be pickled, as the function that it wraps."""
    if type(value) is FunctionType and hasattr(value, "get_compiler_config"):
        return operator.getitem, ([inspect.unwrap(value, stop=lambda inner: inner is not value)], 0)
    return None


def sparing_original(value: object, reduced: object) -> object:
    """Changes `reduced`, cloudpickle's form of `value`, so that loading a class leaves the original class as it is."""
    if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == _WITH_SETTER:
        _originals.add(value)
        return (*reduced[:-1], partial(_fill_unless_original, reduced[-1]))
    return reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        return uncompiled(value) or sparing_original(value, super().reducer_override(value))


def dumps(value: object, pickler: Callable[..., Pickler] = Pickler) -> bytes:
    """Uses protocol 4, with which every array is writable once loaded. Protocol 5 keeps read-only arrays so."""
    file = io.BytesIO()
    pickler(file, protocol=4).dump(value)
    return file.getvalue()


class Pickled:
    """Stands for a value inside another pickle, and is that value once loaded."""

    def __init__(self, dump: Callable[[], bytes]) -> None:
        self._dump = dump

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._dump(),)


class PickledError(NamedTuple):
    """An exception for another process. It is a pickle of its own, since an exception may pickle and yet not load."""

    pickled: bytes
    """Empty if the exception cannot be pickled."""
    traceback: str

    @classmethod
    def of(cls, error: Exception, dumps: Callable[[object], bytes] = dumps) -> "PickledError":
        trace = "".join(traceback.format_exception(error)).rstrip()
        try:
            return cls(dumps(error), trace)
        except Exception:
            return cls(b"", trace)

    def load(self, place: str) -> Exception:
        """The exception with its traceback in `place` as a note, or else a WorkerError that quotes that traceback."""
        trace = f"In {place}:\n{self.traceback}"
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            return WorkerError(trace)
        if not isinstance(error, Exception):
            return WorkerError(trace)
        error.add_note(trace)
        return error
