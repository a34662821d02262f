"""Pickles modules as people write them: scripted, compiled, wrapped for several GPUs, or holding closures.

`copy.deepcopy` would leave a lambda in the copy bound to the original, whose weights it would then go on reading.
"""

import io
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from headrace.core.nest import Array, Nest
from headrace.core.process.pickling import Pickler, dumps
from headrace.policies.devices import name_here
from headrace.policies.torch.shared_memory import SharedMemory

if TYPE_CHECKING:
    from _typeshed import SupportsWrite

_Value = TypeVar("_Value")


class Unwrapped(nn.Module):
    """Takes a wrapper's place in a copy. It keeps the prefix that the wrapper gave to the names of the weights."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__()
        self.add_module(name, module)
        self._name = name

    def forward(self, *args: object, **kwargs: object) -> object:
        return getattr(self, self._name)(*args, **kwargs)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        try:
            return super().__getattr__(name)
        except AttributeError:  # torch.compile's wrapper passes on its module's attributes.
            if name.startswith("_") or not list(self.children()):
                raise
            found: Tensor | nn.Module = getattr(next(self.children()), name)
            return found


def is_wrapper(module: object) -> bool:
    """Whether it changes only how its one child is run. A subclass with its own `forward` does more."""
    kind = type(module)
    # The class is known by its name, since torch does not export it.
    if kind.__name__ == "OptimizedModule" and kind.__module__.startswith("torch."):
        return True
    wrappers = (Unwrapped, nn.DataParallel, nn.parallel.DistributedDataParallel)
    return any(issubclass(kind, each) and kind.forward is each.forward for each in wrappers)


def unwrap(module: nn.Module) -> nn.Module:
    while is_wrapper(module):
        module = next(module.children())
    return module


def with_prefix_of(names: Collection[str], weights: Mapping[str, Nest]) -> Mapping[str, Nest]:
    """Renames weights that differ from `names` only in the prefixes of wrappers. Others come back as they are."""
    bare = partial(re.sub, r"^(module\.|_orig_mod\.)+", "")
    own = {bare(name): name for name in names}
    renamed = {own.get(bare(str(name)), name): value for name, value in weights.items()}
    return renamed if len(renamed) == len(weights) and renamed.keys() == set(names) else weights


class ModulePickler(Pickler):
    """Pickles modules without their DDP or torch.compile wrappers: a copy has no process group and no compiler.

    Tensors come back without gradients, on their device or else on one that the loading process has. Those that shared
    memory still do, with each other and with NumPy's arrays.
    """

    def __init__(self, file: "SupportsWrite[bytes]", protocol: int) -> None:
        super().__init__(file, protocol)
        self._memory = SharedMemory([])

    def dump(self, value: object) -> None:
        survey = _TensorLister(io.BytesIO(), 4)
        Pickler.dump(survey, value)
        self._memory = SharedMemory(survey.found)
        super().dump(value)

    def name_of(self, device: torch.device) -> str:
        """The device that the copy asks for."""
        return str(device)

    def reducer_override(self, value: object) -> object:
        if isinstance(value, torch.jit.ScriptModule):
            file = io.BytesIO()
            torch.jit.save(value, file)
            device = next((weight.device for weight in value.state_dict().values()), torch.device("cpu"))
            return _load_script, (np.frombuffer(file.getvalue(), np.uint8), self.name_of(device))
        if isinstance(value, nn.Module) and is_wrapper(value):
            return Unwrapped, next(value.named_children())
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # Such as by `spectral_norm`.
            # torch refuses to pickle it, since plain pickle cannot write its class.
            return object.__new__, (type(value),), nn.Module.__getstate__(value)  # type: ignore[no-untyped-call]
        if isinstance(value, torch.device):
            return _device_here, (self.name_of(value),)
        if isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter) and not value.is_meta:
            return self._reduce_tensor(value)
        if type(value) is np.ndarray and (view := self._memory.reduce_array(value)):
            return view
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Tensor) -> tuple[object, ...]:
        device = self.name_of(tensor.device)
        kind = isinstance(tensor, nn.Parameter), tensor.requires_grad and tensor.is_leaf
        if tensor.layout is not torch.strided or tensor.is_quantized:
            return _load_other, (pickle.dumps(tensor.detach().cpu()), device, *kind)
        dense = tensor.resolve_conj().resolve_neg()
        place = dense.storage_offset(), tuple(dense.shape), dense.stride()
        storage = self._memory.storage_of(dense, device)
        return _view, (storage, place, dense.dtype, *kind), vars(tensor) or None, None, None, _set_attributes


class CpuPickler(ModulePickler):
    """Tensors come back on the CPU."""

    def name_of(self, device: torch.device) -> str:
        return "meta" if device.type == "meta" else "cpu"

    def reducer_override(self, value: object) -> object:
        return value.contents() if isinstance(value, Portable) else super().reducer_override(value)


class _TensorLister(CpuPickler):
    """Lists the tensors and arrays that a pickle would hold, and writes none of them."""

    def __init__(self, file: "SupportsWrite[bytes]", protocol: int) -> None:
        super().__init__(file, protocol)
        self.found: list[Tensor | Array] = []

    def persistent_id(self, item: object) -> int | None:
        if isinstance(item, Tensor) or (type(item) is np.ndarray and not item.dtype.hasobject):
            self.found.append(item)
            return 0
        return 0 if _is_code(item) or isinstance(item, torch.jit.ScriptModule) else None


def _is_code(item: object) -> bool:
    """A class, or a function that holds nothing."""
    return isinstance(item, type) or (type(item) is FunctionType and not (item.__closure__ or item.__defaults__))


def _device_here(name: str) -> torch.device:
    return torch.device(name_here(name))


def _load_script(saved: Array, device: str) -> object:
    return torch.jit.load(io.BytesIO(saved.tobytes()), _device_here(device))  # type: ignore[no-untyped-call]


def _load_other(pickled: bytes, device: str, is_parameter: bool, requires_grad: bool) -> Tensor:
    return _as_kind(pickle.loads(pickled).to(_device_here(device)), is_parameter, requires_grad)


class Portable(ABC):
    """An object that `pickle` and `copy.deepcopy` both copy through a CpuPickler."""

    @abstractmethod
    def contents(self) -> tuple[object, ...]:
        """What `__reduce__` would otherwise return."""

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (dumps(self, CpuPickler),)

    def __deepcopy__(self, memo: object) -> Self:
        return _clone(self)


def _view(
    memory: Tensor,
    place: tuple[int, tuple[int, ...], tuple[int, ...]],
    dtype: torch.dtype,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    tensor = memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), *place)
    return _as_kind(tensor, is_parameter, requires_grad)


def _as_kind(tensor: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Tensor, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)


def _clone(value: _Value) -> _Value:
    """A copy on the CPU for this process. It shares classes and plain functions, so their globals need not pickle."""
    shared: list[object] = []

    class Sharing(CpuPickler):
        def persistent_id(self, item: object) -> int | None:
            if _is_code(item):
                shared.append(item)
                return len(shared) - 1
            return None

    class Loader(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return shared[index]

    file = io.BytesIO()
    Sharing(file, 4).dump(value)
    twin: _Value = Loader(io.BytesIO(file.getvalue())).load()
    return twin
