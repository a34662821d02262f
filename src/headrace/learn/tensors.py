"""Moves a batch into torch."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from headrace.core.batch.columns import PARTS
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import require
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Array, Nest

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

_copy_stream = cache(torch.cuda.Stream)


def to_torch(batch: Mapping[str, Nest], device: "str | torch.device" = "cpu") -> dict[str, Nest]:
    """Returns a dict like `batch`, with a tensor on `device` for each array of numbers. Dtypes stay as they are.

    `batch` is a `SampleBatch`, a `MultiAgentBatch`, or what their `time_major()`, `unrolls()` or `padded()` returns.
    Strings and None pass through. On the CPU a tensor shares its array's memory, unless that is read-only. For CUDA the
    call returns while the copies are under way, and later work on the current stream waits for them.
    """
    if not isinstance(batch, Mapping):
        raise OptionTypeError(f"to_torch takes a batch or a dict of arrays, not {type(batch).__name__}.")
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise OptionError(f"device={device!r} cannot be used: {error}") from error
    if target.type == "cuda":
        return _to_cuda(batch, target)
    return dict(_convert(batch, lambda tensor: tensor.to(target)))


def _convert(value: Nest, move: Callable[[torch.Tensor], torch.Tensor]) -> Nest:
    if isinstance(value, np.ndarray):
        return move(_share(value)) if value.dtype.kind in "biufc" else value
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, SampleBatch):
        value = {**value, **{name: part for name in PARTS[1:] if (part := getattr(value, name)) is not None}}
    if isinstance(value, Mapping):
        return {key: _convert(item, move) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_convert(item, move) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _share(array: Array) -> torch.Tensor:
    # torch has no read-only tensors: one that shared such an array could write into Ray's object store.
    if array.flags.writeable and array.dtype.isnative and all(s >= 0 and not s % array.itemsize for s in array.strides):
        return torch.from_numpy(array)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))


def _to_cuda(batch: Mapping[str, Nest], device: torch.device) -> dict[str, Nest]:
    """Copies on a stream of its own, so that the copies overlap the kernels that are already queued."""
    computing = torch.cuda.current_stream(device)
    copying = _copy_stream(device)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "cpu":
            return tensor.to(device)
        # torch's pool of pinned memory holds a block back until the copy that reads it has finished.
        staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(copying):
            moved = staged.to(device, non_blocking=True)
        # Otherwise the next copy could reuse this device memory while the learner's kernels still read it.
        moved.record_stream(computing)
        return moved

    converted = dict(_convert(batch, move))
    computing.wait_stream(copying)
    return converted
