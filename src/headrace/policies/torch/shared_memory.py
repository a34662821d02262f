"""Writes the memory under a module's tensors into a pickle once, so that what overlapped does so in the copy too."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headrace.core.nest import Array
from headrace.policies.devices import name_here

_ALIGNMENT = 64


@dataclass
class _Block:
    """A stretch of the CPU's memory that several storages or arrays cover. It loads as a tensor of bytes."""

    start: int
    stop: int
    members: list[Array] = field(default_factory=list)
    has_tensor: bool = False

    def offset_of(self, address: int) -> int:
        """Where an address is in the copy. Each member keeps its alignment."""
        return address - self.start + self.start % _ALIGNMENT

    def __reduce__(self) -> tuple[object, ...]:
        data = np.zeros(self.offset_of(self.stop), np.uint8)
        for member in self.members:
            offset = self.offset_of(member.ctypes.data)
            np.ndarray(member.shape, member.dtype, data, offset, member.strides)[...] = member
        return _load_bytes, (data, "cpu")


class _Storage:
    """Loads as a tensor of bytes over a whole storage."""

    def __init__(self, data: Tensor, device: str, block: _Block | None) -> None:
        self._data = data
        self._device = device
        self._block = block

    def __reduce__(self) -> tuple[object, ...]:
        if self._block is None:
            return _load_bytes, (self._data.numpy(force=True), self._device)
        return _part_of, (self._block, self._block.offset_of(self._data.data_ptr()), len(self._data))


class SharedMemory:
    """`values` are the tensors and arrays of one pickle. Storages overlap where they were made from one array."""

    def __init__(self, values: Iterable[Tensor | Array]) -> None:
        self._storages: dict[tuple[torch.device, int, int], _Storage] = {}
        self._blocks = _overlapping(values)
        self._starts = [block.start for block in self._blocks]

    def storage_of(self, tensor: Tensor, device: str) -> _Storage:
        """The result keeps the storage alive, so that no other storage can get its address."""
        data = _bytes_under(tensor)
        start = data.data_ptr()
        size = len(data)
        key = tensor.device, start, size
        if key not in self._storages:
            block = self._block_around(start, start + size) if tensor.is_cpu else None
            self._storages[key] = _Storage(data, device, block)
        return self._storages[key]

    def reduce_array(self, array: Array) -> tuple[object, ...] | None:
        """How to pickle an array that shares memory with a tensor. None for any other."""
        block = self._block_around(*_bounds(array)) if self._blocks and array.size else None
        if block is None:
            return None
        return _array_in, (block, block.offset_of(array.ctypes.data), array.shape, array.dtype, array.strides)

    def _block_around(self, start: int, stop: int) -> _Block | None:
        index = bisect_right(self._starts, start) - 1
        return self._blocks[index] if index >= 0 and stop <= self._blocks[index].stop else None


def _overlapping(values: Iterable[Tensor | Array]) -> list[_Block]:
    """The blocks, by address, in which a storage overlaps another storage or an array."""
    storages: dict[tuple[int, int], Array] = {}
    arrays: dict[int, Array] = {}
    for value in values:
        if isinstance(value, np.ndarray):
            arrays[id(value)] = value
        elif type(value) in (Tensor, torch.nn.Parameter) and _is_dense_on_cpu(value):
            data = _bytes_under(value).numpy()
            storages[_bounds(data)] = data
    members = [(data, True) for data in storages.values()] + [(array, False) for array in arrays.values()]
    blocks: list[_Block] = []
    for array, is_tensor in sorted(members, key=lambda member: _bounds(member[0])):
        if not array.size:
            continue
        start, stop = _bounds(array)
        if not blocks or start >= blocks[-1].stop:
            blocks.append(_Block(start, stop))
        block = blocks[-1]
        block.stop = max(block.stop, stop)
        block.members.append(array)
        block.has_tensor |= is_tensor
    return [block for block in blocks if block.has_tensor and len(block.members) > 1]


def _is_dense_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_quantized


def _bytes_under(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _bounds(array: Array) -> tuple[int, int]:
    """The addresses of its first byte and of the one after its last. NumPy 2 moved its own function for this."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _load_bytes(data: Array, device: str) -> Tensor:
    return torch.tensor(data, device=name_here(device))


def _part_of(block: Tensor, offset: int, size: int) -> Tensor:
    return torch.from_numpy(block.numpy()[offset : offset + size])


def _array_in(block: Tensor, offset: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, block.numpy(), offset, strides)
