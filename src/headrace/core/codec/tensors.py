"""A torch tensor as raw bytes, and those bytes as a tensor on the CPU. Import it only where torch is in use.

torch's own pickle names the device, which the reader may lack. It also copies a tensor's whole storage several times,
and again for each other view of that storage.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.core.nest import Array


class TensorSpec(NamedTuple):
    """All of a tensor but its bytes."""

    kind: type[Tensor]
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool


class DeviceBytes:
    """A run of bytes on a GPU. They are copied from there straight to their target."""

    def __init__(self, data: Tensor) -> None:
        self._data = data
        self.device = str(data.device)
        self.address = data.data_ptr()
        self.size = len(data)

    def read(self, start: int, stop: int) -> Array:
        return self._data[start:stop].cpu().numpy()

    def copy_to(self, target: Array, start: int) -> None:
        torch.from_numpy(target).copy_(self._data[start:])


def is_only_bytes(tensor: Tensor) -> bool:
    """Whether a TensorSpec and bytes describe it fully. A Parameter or a sparse tensor pickles as such tensors."""
    kind = type(tensor)
    if kind.__reduce_ex__ is not Tensor.__reduce_ex__ or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def take_apart(tensor: Tensor) -> tuple[TensorSpec, Tensor]:
    """The tensor's spec, and its bytes as uint8. Those are a view of its own memory, unless that has gaps."""
    plain = tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
    if not (plain.is_cpu or plain.is_cuda):  # Other devices' tensors need not have an address.
        plain = plain.cpu()
    if _span(plain) > plain.numel():
        plain = plain.contiguous()
    requires_grad = tensor.requires_grad and tensor.is_leaf
    spec = TensorSpec(type(tensor), plain.dtype, tuple(plain.shape), plain.stride(), requires_grad)
    data = torch.empty(0, dtype=torch.uint8, device=plain.device)
    if plain.numel():
        width = plain.element_size()
        data = data.set_(plain.untyped_storage()).narrow(0, int(plain.storage_offset()) * width, _span(plain) * width)
    return spec, data


def _span(tensor: Tensor) -> int:
    """How many elements lie from its first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def as_array(data: Tensor) -> Array:
    """A view of bytes on the CPU. `Tensor.numpy()` would forbid ever resizing the learner's tensor."""
    return np.from_dlpack(data) if len(data) else np.empty(0, np.uint8)


def put_together(spec: TensorSpec, data: Array, attributes: dict[str, object]) -> Tensor:
    """The tensor is a view of `data`, which must be writable."""
    if len(data):
        storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
        tensor = torch.empty(0, dtype=spec.dtype, device="cpu").set_(storage, 0, spec.shape, spec.strides)
    else:
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    if spec.kind is not Tensor:
        tensor = tensor.as_subclass(spec.kind)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(spec.requires_grad)
