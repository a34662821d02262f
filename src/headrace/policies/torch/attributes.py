"""What a module holds outside its `state_dict()`, and would lose if it were built again from its class.

That is its buffers with `persistent=False`, its tensors and arrays, also in lists and dicts, and the plain values that
its constructor drew at random or that were set afterwards. Each has a dotted name, as a weight has.
"""

import copy
import random
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from headrace.core import nest
from headrace.core.errors import OptionError

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CACHE_OF_RNNS = "_flat_weights"
_SCALARS = (bool, int, float, type(None))

_drawn_by_class: WeakKeyDictionary[type, dict[str, frozenset[str]]] = WeakKeyDictionary()
"""What `drawn_names` found, by the text of the constructor's arguments."""


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):  # Its Python attributes are torch's bookkeeping.
            continue
        prefix = f"{path}." if path else ""
        for name, value in vars(part).items():
            if name not in _OF_EVERY_MODULE and name != _CACHE_OF_RNNS:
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


def _holds_arrays(value: object) -> bool:
    """Whether it is an array, or a list, tuple or dict of arrays. A list of parameters only points to weights."""
    if type(value) is dict and _is_plain(list(value)):
        return _holds_arrays(list(value.values()))
    if type(value) is list or type(value) is tuple:
        return bool(value) and all(_is_array(item) and not isinstance(item, nn.Parameter) for item in value)
    return _is_array(value)


def plain_values(module: nn.Module) -> dict[str, object]:
    """A copy of its numbers, flags and strings, and of its lists and dicts of them."""
    return {name: copy.deepcopy(value) for name, value in _attributes(module) if _is_plain(value)}


def drawn_names(module: nn.Module, kwargs: Mapping[str, Any], as_built: Mapping[str, object]) -> Collection[str]:
    """The plain values that come out otherwise when the module is built again, such as a random permutation.

    That takes a second module, once for each class and arguments. None is built unless a class of the user's has a
    float or a list: whole numbers are nearly always sizes.
    """
    known = _drawn_by_class.setdefault(type(module), {})
    key = repr(kwargs)
    if key in known:
        return known[key]
    own_parts = {path for path, part in module.named_modules() if not type(part).__module__.startswith("torch.")}
    own_values = [value for name, value in as_built.items() if name.rpartition(".")[0] in own_parts]
    drawn: frozenset[str] = frozenset()
    if any(isinstance(value, float | np.floating | list | tuple | dict) for value in own_values):
        again = plain_values(_build_unnoticed(type(module), kwargs))
        drawn = frozenset(name for name, value in as_built.items() if repr(again.get(name)) != repr(value))
    known[key] = drawn
    return drawn


def _build_unnoticed(module_class: type, kwargs: Mapping[str, Any]) -> nn.Module:
    """Builds the module, and leaves the global generators, which are the user's, as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            module: nn.Module = module_class(**kwargs)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return module


def get_attributes(module: nn.Module, as_built: Mapping[str, object], drawn: Collection[str]) -> dict[str, object]:
    """`as_built` is what `plain_values` gave when the module was new. The result shares memory with the module."""

    def is_needed(name: str, value: object) -> bool:
        if not _is_plain(value):
            return _holds_arrays(value)
        return name in drawn or name not in as_built or repr(as_built[name]) != repr(value)

    return {name: value for name, value in _attributes(module) if is_needed(name, value)}


def differing_values(module: nn.Module, twin: nn.Module, drawn: Collection[str]) -> dict[str, object]:
    """CPU copies of the module's `drawn` values, and of those of its tensors and arrays that differ in `twin`."""
    theirs = dict(_attributes(twin))
    differing: dict[str, object] = {}
    for name, value in _attributes(module):
        if _holds_arrays(value) and not _are_equal(value, theirs.get(name)):
            differing[name] = nest.map_leaves(_copy_on_cpu, value)
        elif name in drawn and _is_plain(value):
            differing[name] = copy.deepcopy(value)
    return differing


def _copy_on_cpu(array: object) -> object:
    return array.detach().cpu().clone() if isinstance(array, Tensor) else copy.deepcopy(array)


def _are_equal(value: object, other: object) -> bool:
    """`value` holds arrays."""
    if isinstance(value, Tensor):
        return isinstance(other, Tensor) and value.dtype == other.dtype and torch.equal(value.cpu(), other.cpu())
    if isinstance(value, np.ndarray):
        return isinstance(other, np.ndarray) and value.dtype == other.dtype and np.array_equal(value, other)
    if type(value) is not type(other) or not _holds_arrays(other):
        return False
    if isinstance(value, dict) and isinstance(other, dict) and list(value) != list(other):
        return False
    ours, theirs = nest.leaves(value), nest.leaves(other)
    return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def set_attributes(module: nn.Module, attributes: Mapping[str, object]) -> None:
    """Takes what `get_attributes` gave. Call it after the weights are set."""
    present = dict(_attributes(module))
    parts = dict(module.named_modules())
    for name, value in attributes.items():
        path, _, attribute = name.rpartition(".")
        if path not in parts or (name not in present and callable(getattr(parts[path], attribute, None))):
            raise OptionError(f"The state has the attribute {name!r}, which does not fit {type(module).__name__}.")
        old = present.get(name)
        if _holds_arrays(value):
            if _are_equal(value, old):  # An equal tensor stays, since it may be a view of a weight.
                continue
            value = nest.map_leaves(partial(_on_device, _device(module, old)), value)
        setattr(parts[path], attribute, value)


class ChangedFloats:
    """The module's float attributes, such as a temperature, that have been set anew since this object was made.

    Whole numbers and flags are left out: they often describe a cache, which another copy has in another state.
    """

    def __init__(self, module: nn.Module) -> None:
        parts = dict(module.named_modules())
        self._first: list[tuple[str, nn.Module, str, object]] = []
        for name, value in _attributes(module):
            if isinstance(value, int | float | np.floating):
                path, _, attribute = name.rpartition(".")
                self._first.append((name, parts[path], attribute, value))
        self._changed: dict[str, object] = {}

    def now(self) -> dict[str, object]:
        """The changed floats. One that is back at its first value is still listed, since a worker may have another."""
        for name, part, attribute, first in self._first:
            value = vars(part).get(attribute)
            if name in self._changed or (value is not first and isinstance(value, float | np.floating)):
                self._changed[name] = value
        return {name: value for name, value in self._changed.items() if _is_plain(value)}


def _on_device(device: torch.device, array: object) -> object:
    return array.to(device) if isinstance(array, Tensor) else array


def _device(module: nn.Module, old: object) -> torch.device:
    like = old if isinstance(old, Tensor) else next(module.parameters(), None)
    return torch.device("cpu") if like is None else like.device
