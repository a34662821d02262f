"""Carries commands and replies between a worker and one env's process: pickles on a socket, arrays in shared memory."""

import io
import itertools
import mmap
import os
import pickle
import select
import socket
import struct
import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from headrace.core.nest import Array
from headrace.core.process import pickling

_HEADER = struct.Struct("<QQ")
"""The bytes of the pickle, and those of the shared memory that it refers to."""
_READ_BYTES = 1 << 16
_ALIGNMENT = 64
_SHARED = pickle.PickleBuffer(bytearray())
"""Stands in a pickle for the shared memory, which the reader puts in its place."""


def nameless_file() -> IO[bytes]:
    """A file without a name. Nothing is left of it once its processes are gone, however they ended."""
    if hasattr(os, "memfd_create"):  # conda-forge's Pythons and macOS lack `memfd_create`.
        return open(os.memfd_create("headrace-env"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _reduce_scalar(scalar: np.generic) -> tuple[object, ...]:
    return type(scalar), (scalar.item(),)


_SCALARS = (np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.float32, np.float64)


class EnvChannel:
    """One end of the link. Arrays read from `memory` are valid until the writer's next message with arrays.

    Only the end with `writes_memory` puts arrays there. The other sends copies, which its reader may keep.
    """

    def __init__(self, link: socket.socket, memory: IO[bytes] | None = None, writes_memory: bool = False) -> None:
        self._link = link
        self.fd = link.fileno()
        self._memory = memory
        self._mapping: mmap.mmap | bytearray = bytearray()
        self._used = 0
        self._unread = bytearray()
        self._pickled = io.BytesIO()
        self._pickler = pickle.Pickler(self._pickled, 5, buffer_callback=lambda buffer: buffer is not _SHARED)
        # NumPy's own ways of pickling take several times as long, and there are a few of these in each step.
        reducers: dict[type, Callable[[Any], Any]] = dict.fromkeys(_SCALARS, _reduce_scalar)
        reducers[np.ndarray] = self._share if writes_memory else _copied
        self._pickler.dispatch_table = reducers

    def _share(self, array: Array) -> object:
        if array.dtype.kind not in "biufc" or not array.size:
            return array.__reduce__()
        start = self._used
        end = start + array.nbytes
        if end > len(self._mapping):
            assert self._memory
            os.ftruncate(self._memory.fileno(), max(2 * end, mmap.PAGESIZE))
            self._map()
        self._mapping[start:end] = array.data if array.flags.c_contiguous else array.tobytes()
        self._used = end + -end % _ALIGNMENT
        return np.ndarray, (array.shape, array.dtype.str, _SHARED, start)

    def _map(self) -> None:
        """Maps the whole file anew. The earlier mapping lasts for as long as an array refers to it."""
        assert self._memory
        self._mapping = mmap.mmap(self._memory.fileno(), 0)

    def pack(self, message: object) -> bytes:
        """Pickles a message quickly. It raises for what only cloudpickle can write."""
        self._used = 0
        self._pickled.seek(0)
        self._pickled.truncate()
        try:
            self._pickler.dump(message)
        finally:
            self._pickler.clear_memo()
        pickled = self._pickled.getvalue()
        shared_size = len(self._mapping) if self._used else 0
        return _HEADER.pack(len(pickled), shared_size) + pickled

    @staticmethod
    def pack_anything(message: object) -> bytes:
        """Also pickles lambdas and a script's classes. It leaves the shared memory as it is."""
        pickled = pickling.dumps(message)
        return _HEADER.pack(len(pickled), 0) + pickled

    def write(self, packed: bytes, timeout_s: float | None = None) -> None:
        """Raises an OSError if the other end is gone, or takes nothing for `timeout_s`."""
        rest: bytes | memoryview = packed
        while True:
            try:
                sent = self._link.send(rest, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            if sent == len(rest):
                return
            rest = memoryview(rest)[sent:]
            waiting = select.poll()
            waiting.register(self.fd, select.POLLOUT)
            if not waiting.poll(None if timeout_s is None else 1000 * timeout_s):
                raise TimeoutError("The other process reads nothing.")

    def read(self) -> list[Callable[[], Any]]:
        """Waits for some bytes, and returns a loader for each message that they complete. EOFError marks the end."""
        try:
            chunk = self._link.recv(_READ_BYTES)
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise EOFError
        unread = self._unread
        unread += chunk
        loaders: list[Callable[[], Any]] = []
        while len(unread) >= _HEADER.size:
            size, shared_size = _HEADER.unpack_from(unread)
            end = _HEADER.size + size
            if len(unread) < end:
                break
            if shared_size > len(self._mapping):
                self._map()
            loaders.append(partial(pickle.loads, unread[_HEADER.size : end], buffers=itertools.repeat(self._mapping)))
            del unread[:end]
        return loaders

    def close(self) -> None:
        self._link.close()
        self._mapping = bytearray()
        self._pickler.dispatch_table = {}  # The table refers back to this channel, which would make a cycle.
        if self._memory:
            self._memory.close()


def _copied(array: Array) -> object:
    if array.dtype.kind not in "biufc" or not array.size:
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))
