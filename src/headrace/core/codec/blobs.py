"""Weights in one piece of memory: a pickle, and then the raw bytes of its large arrays and of its tensors.

Memory that several of them share is written once. A tensor keeps its dtype, and is on the CPU when it is loaded.
"""

import io
import pickle
import sys
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from headrace.core.interfaces import Serialized
from headrace.core.nest import Array, Nest
from headrace.core.process.helper_threads import HelperThreads
from headrace.core.process.pickling import Pickler

SMALL_BYTES = 1 << 16
_ALIGNMENT = 64
_WIDEST_ELEMENT = 16
_COMPARED_AT_ONCE = 1 << 18
_LEAST_BYTES_FOR_THREADS = 64 << 20
"""Tensor by tensor, one thread copies only half as fast as it does one large block, whose writes bypass the cache."""


class BlobIndex(NamedTuple):
    """What lies where in a Blob."""

    places: list[tuple[int, int]]
    """The offset and size of the pickle, and then of each of its buffers. Those of buffers may overlap."""
    has_tensors: bool


class Blob:
    def __init__(self, memory: Array, contents: BlobIndex) -> None:
        self.memory = memory
        self.contents = contents
        self.for_ray: Serialized | None = None
        """The Blob as it was serialised for Ray, kept so that this is done only once."""

    def load(self, writable: bool = True) -> Nest:
        """Its large arrays and its tensors are views of `memory`, or of one copy of it."""
        memory = self.memory
        # torch has no read-only tensors, so an in-place operation would change the weights of other readers.
        if (writable or self.contents.has_tensors) and not memory.flags.writeable:
            memory = memory.copy()
        data, *buffers = [memory[offset : offset + size] for offset, size in self.contents.places]
        return pickle.loads(data.data, buffers=buffers)


class _Source(Protocol):
    """A run of bytes, where the value has them."""

    device: str
    address: int
    size: int

    def read(self, start: int, stop: int) -> Array: ...

    def copy_to(self, target: Array, start: int) -> None:
        """Copies all from `start` on."""


class _HostBytes:
    device = "cpu"

    def __init__(self, data: Array) -> None:
        self._data = data
        self.address: int = data.__array_interface__["data"][0]
        self.size = len(data)

    def read(self, start: int, stop: int) -> Array:
        return self._data[start:stop]

    def copy_to(self, target: Array, start: int) -> None:
        target[:] = self._data[start:]


class _Buffers:
    """Collects the sources of a pickle's buffers, in their order."""

    def __init__(self) -> None:
        self.sources: list[_Source] = []
        self.of_tensors: dict[pickle.PickleBuffer, _Source] = {}

    def stand_in(self, source: _Source) -> pickle.PickleBuffer:
        """An empty buffer that holds a tensor's place in the pickle, which cannot refer to memory on a GPU."""
        buffer = pickle.PickleBuffer(bytearray())
        self.of_tensors[buffer] = source
        return buffer

    def stays_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if self.of_tensors and (source := self.of_tensors.get(buffer)):
            self.sources.append(source)
        elif len(raw := buffer.raw()) >= SMALL_BYTES:
            self.sources.append(_HostBytes(np.frombuffer(raw, np.uint8)))
        else:
            return True
        return False


class _BlobPickler(Pickler):
    def __init__(self, file: io.BytesIO, buffers: _Buffers) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.stays_inline)
        self._buffers = buffers
        self._torch = sys.modules.get("torch")

    def reducer_override(self, value: object) -> object:
        if self._torch is None or not isinstance(value, self._torch.Tensor):
            return super().reducer_override(value)
        from headrace.core.codec import tensors

        if not tensors.is_only_bytes(value):
            return NotImplemented
        spec, data = tensors.take_apart(value)
        source = _HostBytes(tensors.as_array(data)) if data.is_cpu else tensors.DeviceBytes(data)
        return tensors.put_together, (spec, self._buffers.stand_in(source), vars(value))


def _is_dict_of_small_arrays(value: Nest) -> bool:
    """Whether a name, a type code, a shape and bytes say all about each of its entries."""
    if type(value) is not dict:
        return False
    for name, array in value.items():
        if type(name) is not str or type(array) is not np.ndarray or array.nbytes >= SMALL_BYTES:
            return False
        if not (array.flags.carray and array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc"):
            return False
    return len(set(map(id, value.values()))) == len(value)  # Tied weights must stay tied.


class _SmallArrays:
    """Pickles a small network's weights as plain values.

    Pickle would look up NumPy's functions by name and build each dtype anew, in the learner and in every worker, which
    takes far longer than copying such arrays.
    """

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays

    def __reduce__(self) -> tuple[object, ...]:
        entries = [(name, array.shape, array.dtype.str, bytearray(array.data)) for name, array in self._arrays.items()]
        return _small_arrays, (entries,)


def _small_arrays(entries: list[tuple[str, tuple[int, ...], str, bytearray]]) -> dict[str, Array]:
    return {name: np.ndarray(shape, code, data) for name, shape, code, data in entries}


def _as_plain_values(value: Nest) -> object:
    """A stand-in for a small network's weights, which a league sends with a serial number. None for anything else."""
    if type(value) is tuple and len(value) == 2 and type(value[0]) is int:
        return (value[0], _SmallArrays(value[1])) if _is_dict_of_small_arrays(value[1]) else None
    return _SmallArrays(value) if _is_dict_of_small_arrays(value) else None


class _Copy(NamedTuple):
    """A source's bytes from `start` on go to `offset`. Those before are there already, from a source that overlaps."""

    source: _Source
    start: int
    offset: int

    def target(self, memory: Array) -> Array:
        return memory[self.offset : self.offset + self.source.size - self.start]

    def is_in(self, memory: Array) -> bool:
        """It compares in pieces, to stop at the first that differs."""
        target = self.target(memory)
        for first in range(0, len(target), _COMPARED_AT_ONCE):
            own = self.source.read(self.start + first, self.start + first + _COMPARED_AT_ONCE)
            if not np.array_equal(own, target[first : first + _COMPARED_AT_ONCE]):
                return False
        return True


class Draft:
    """A value's Blob before its arrays and tensors are copied. They must not change until it is written."""

    def __init__(self, value: Nest) -> None:
        self._copies: list[_Copy]
        if plain := _as_plain_values(value):
            pickled = _HostBytes(np.frombuffer(pickle.dumps(plain, 5), np.uint8))
            self._copies = [_Copy(pickled, 0, 0)]
            self.nbytes = pickled.size
            self._contents = BlobIndex([(0, pickled.size)], has_tensors=False)
            return
        file = io.BytesIO()
        buffers = _Buffers()
        _BlobPickler(file, buffers).dump(value)
        sources = [_HostBytes(np.frombuffer(file.getvalue(), np.uint8)), *buffers.sources]
        self._copies = []
        self.nbytes = 0
        places = [(0, 0)] * len(sources)
        for group in _overlapping(sources):
            first = sources[group[0]].address
            # Keep each source's alignment, even that of floats which lie inside a buffer of bytes.
            base = self.nbytes + -self.nbytes % _ALIGNMENT + (first % _WIDEST_ELEMENT if len(group) > 1 else 0)
            self.nbytes = base
            for index in group:
                source = sources[index]
                offset = base + source.address - first
                places[index] = offset, source.size
                if offset + source.size > self.nbytes:
                    self._copies.append(_Copy(source, self.nbytes - offset, self.nbytes))
                    self.nbytes = offset + source.size
        self._contents = BlobIndex(places, bool(buffers.of_tensors))

    def matches(self, blob: Blob) -> bool:
        return blob.contents == self._contents and all(copy.is_in(blob.memory) for copy in self._copies)

    def write(self, memory: Array) -> Blob:
        """`memory` holds `nbytes`."""
        # A GPU's copies stay on this thread, since each thread has its own current CUDA stream.
        if self.nbytes >= _LEAST_BYTES_FOR_THREADS and all(copy.source.device == "cpu" for copy in self._copies):
            with closing(HelperThreads("headrace-copier")) as threads:
                threads.share(partial(_copy_all, memory), self._copies, threads.num_threads)
        else:
            _copy_all(memory, self._copies)
        return Blob(memory, self._contents)


def _copy_all(memory: Array, copies: Iterable[_Copy]) -> None:
    for copy in copies:
        copy.source.copy_to(copy.target(memory), copy.start)


def _overlapping(sources: list[_Source]) -> list[list[int]]:
    """The sources' indices, in groups that each cover one run of memory, and by address within a group.

    The groups are in the order of the pickle, so that equal values give equal Blobs wherever they lie.
    """
    groups: list[list[int]] = []
    device = ""
    end = 0
    for index in sorted(range(len(sources)), key=lambda index: (sources[index].device, sources[index].address)):
        source = sources[index]
        if source.device != device or source.address >= end:
            groups.append([])
            device = source.device
            end = 0
        groups[-1].append(index)
        end = max(end, source.address + source.size)
    return sorted(groups, key=min)


class _Portable:
    def __init__(self, value: Nest) -> None:
        self._value = value

    def __reduce__(self) -> tuple[object, ...]:
        draft = Draft(self._value)
        # Zeros, so that the gaps between the buffers give away nothing of this process's memory.
        return Blob.load, (draft.write(np.zeros(draft.nbytes, np.uint8)),)


def portable(value: Nest) -> Nest:
    """Stands for weights inside any other pickle, such as a Ray call's. They go as a Blob, and arrive as `value`."""
    return _Portable(value)
