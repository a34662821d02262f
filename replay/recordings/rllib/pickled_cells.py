"""RLlib's compressed cells: base64 of an LZ4 frame of a pickle.

The pickle never reaches a real function. NumPy's names resolve to stand-ins that only keep their arguments, and
arrays are built from those after they have been checked.
"""

import base64
import io
import pickle
import pickletools
from typing import Any, Literal, TypeGuard

import lz4.frame
import numpy as np

from headrace.core.codec.chunks import BEST_RATIO
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.rows import Shape, flat_array

_LZ4_MAGIC_IN_BASE64 = "BCJNG"
# The functions that a pickle may name, each with NumPy's own name for it. Old releases of Ray wrapped `_frombuffer`.
_NAMES = {("numpy", "dtype"): "dtype", ("numpy", "ndarray"): "ndarray"}
_NAMES |= {("ray.cloudpickle.cloudpickle_fast", "_numpy_frombuffer"): "_frombuffer"}
_NAMES |= {
    (f"numpy.{core}.{module}", name): name
    for core in ("core", "_core")
    for module, name in (("multiarray", "_reconstruct"), ("numeric", "_frombuffer"))
}


class _PickledCall:
    def __init__(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.name = name
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in _NAMES:
            raise StorageError(f"a compressed cell asks for {module}.{name}, but only NumPy arrays are admitted")
        return lambda *arguments: _PickledCall(_NAMES[module, name], arguments)


def is_pickled(cell: object) -> TypeGuard[str]:
    return isinstance(cell, str) and cell.startswith(_LZ4_MAGIC_IN_BASE64)


def unpickle(cell: str) -> Nest:
    frame = base64.b64decode(cell, validate=True)
    claimed = lz4.frame.get_frame_info(frame)["content_size"]
    if claimed > BEST_RATIO * len(frame):
        raise StorageError(f"a compressed cell of {len(frame)} bytes claims to hold {claimed}")
    data = lz4.frame.decompress(frame)
    # The unpickler allocates whatever a length or a memo index claims. `genops` checks lengths against the data.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(data):
            raise StorageError(f"a pickle of {len(data)} bytes claims a size of {argument}")
    return _build(_Unpickler(io.BytesIO(data)).load(), set())


def _build(value: object, seen: set[int]) -> Nest:
    if id(value) in seen and value != ():  # Repeats could make a small pickle stand for a huge nest.
        raise StorageError("a compressed cell refers to one of its own parts twice")
    seen.add(id(value))
    if isinstance(value, dict):
        return {key: _build(item, seen) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_build(item, seen) for item in value)
    if isinstance(value, _PickledCall) and value.name == "_frombuffer":
        return _array(*value.arguments)
    if isinstance(value, _PickledCall) and value.name == "_reconstruct":
        _, shape, dtype, fortran, data = value.state
        return _array(data, dtype, shape, "F" if fortran else "C")
    raise StorageError(f"a compressed cell holds a {type(value).__name__}, but only NumPy arrays are admitted")


def _array(
    data: bytes, dtype: _PickledCall, shape: Shape, order: Literal["C", "F"], axes: Shape | None = None
) -> Array:
    flat = flat_array(data, f"{dtype.state[1]}{dtype.arguments[0]}", shape)
    return np.array(flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes))
