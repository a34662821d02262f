"""What a module holds outside its `state_dict()`, and would lose if it were built again from its class.

That is its buffers with `persistent=False`, its tensors and arrays, and the plain values that were set after it was
built, such as a temperature. Each has a dotted name, as a weight has.
"""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from headrace.core.errors import OptionError

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SCALARS = (bool, int, float, type(None))


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):  # Its Python attributes are torch's bookkeeping.
            continue
        prefix = f"{path}." if path else ""
        for name, value in vars(part).items():
            if name not in _OF_EVERY_MODULE:
                yield prefix + name, value
        for name, buffer in part.named_buffers(recurse=False):
            if name in part._non_persistent_buffers_set:  # noqa: SLF001 (torch has no public way to ask)
                yield prefix + name, buffer


def _is_plain(value: object, depth: int = 2) -> bool:
    if type(value) is dict:
        return _is_plain([*value.keys(), *value.values()], depth)
    if type(value) is list or type(value) is tuple:
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    if isinstance(value, str):  # The name of a device is right only for this process.
        return type(value) is str and value.partition(":")[0] not in ("cpu", "cuda", "mps", "xpu")
    return type(value) in _SCALARS or isinstance(value, np.bool_ | np.integer | np.floating)


def _is_array(value: object) -> bool:
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not value.is_quantized and not value.is_meta
        return is_dense and value.grad_fn is None  # One with a `grad_fn` is left over from a forward pass.
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def plain_values(module: nn.Module) -> dict[str, object]:
    """A copy of its numbers, flags and strings, and of its lists and dicts of them."""
    return {name: copy.deepcopy(value) for name, value in _attributes(module) if _is_plain(value)}


def get_attributes(module: nn.Module, as_built: Mapping[str, object]) -> dict[str, object]:
    """`as_built` is what `plain_values` gave when the module was new. The result shares memory with the module."""

    def has_changed(name: str, value: object) -> bool:
        return _is_plain(value) and (name not in as_built or repr(as_built[name]) != repr(value))

    return {name: value for name, value in _attributes(module) if _is_array(value) or has_changed(name, value)}


def differing_arrays(module: nn.Module, twin: nn.Module) -> dict[str, object]:
    """CPU copies of the module's tensors and arrays, outside its weights, that its twin has with other values."""
    theirs = dict(_attributes(twin))
    differing: dict[str, object] = {}
    for name, value in _attributes(module):
        if _is_array(value) and not _are_equal(value, theirs.get(name)):
            differing[name] = value.detach().cpu().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
    return differing


def _are_equal(array: object, other: object) -> bool:
    if isinstance(array, Tensor):
        return isinstance(other, Tensor) and array.dtype == other.dtype and torch.equal(array.cpu(), other.cpu())
    return isinstance(other, np.ndarray) and np.array_equal(np.asarray(array), other)


def set_attributes(module: nn.Module, attributes: Mapping[str, object]) -> None:
    """Takes what `get_attributes` gave. Call it after the weights are set."""
    present = dict(_attributes(module))
    parts = dict(module.named_modules())
    for name, value in attributes.items():
        path, _, attribute = name.rpartition(".")
        if path not in parts or (name not in present and callable(getattr(parts[path], attribute, None))):
            raise OptionError(f"The state has the attribute {name!r}, which does not fit {type(module).__name__}.")
        old = present.get(name)
        if isinstance(value, Tensor):
            value = value.to(_device(module, old))
            # An equal tensor stays, since it may be a view of a weight.
            if isinstance(old, Tensor) and old.dtype == value.dtype and torch.equal(old, value):
                continue
        setattr(parts[path], attribute, value)


def _device(module: nn.Module, old: object) -> torch.device:
    like = old if isinstance(old, Tensor) else next(module.parameters(), None)
    return torch.device("cpu") if like is None else like.device
