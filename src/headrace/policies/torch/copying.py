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

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from headrace.core.nest import Nest
from headrace.core.pickling import Pickler, dumps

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
    if kind.__name__ == "OptimizedModule" and kind.__module__.startswith("torch."):  # torch does not export it.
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
    """A copy has no process group and no compiler, so it runs the modules inside such wrappers."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, file := io.BytesIO())
            return _load_script, (file.getvalue(), "cpu" if isinstance(self, CpuPickler) else None)
        if isinstance(value, nn.Module) and is_wrapper(value):
            return Unwrapped, next(value.named_children())
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # Such as by `spectral_norm`.
            # torch refuses to pickle it, since plain pickle cannot write its class.
            return object.__new__, (type(value),), nn.Module.__getstate__(value)  # type: ignore[no-untyped-call]
        return super().reducer_override(value)


def _load_script(saved: bytes, device: str | None) -> object:
    return torch.jit.load(io.BytesIO(saved), device)  # type: ignore[no-untyped-call]


class CpuPickler(ModulePickler):
    """Tensors come back on the CPU and without gradients. Those that shared memory still do."""

    def __init__(self, file: "SupportsWrite[bytes]", protocol: int) -> None:
        super().__init__(file, protocol)
        self._memories: dict[tuple[torch.device, int], tuple[Tensor, _Memory]] = {}

    def reducer_override(self, value: object) -> object:
        if isinstance(value, Portable):
            return value.contents()
        if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
            return super().reducer_override(value)
        if value.layout is not torch.strided or value.is_quantized:
            return pickle.loads, (pickle.dumps(value.cpu()),)
        storage = value.untyped_storage()
        if (key := (value.device, storage.data_ptr())) not in self._memories:
            # The tensor is kept so that no other gets its address.
            self._memories[key] = value, _Memory(value.new_empty(0, dtype=torch.uint8).set_(storage))
        place = value.storage_offset(), tuple(value.shape), value.stride()
        kind = value.dtype, isinstance(value, nn.Parameter), value.requires_grad and value.is_leaf
        return _view, (self._memories[key][1], place, *kind), vars(value) or None, None, None, _set_attributes


class Portable(ABC):
    """Is copied as a CpuPickler would, whoever copies it."""

    @abstractmethod
    def contents(self) -> tuple[object, ...]:
        """What `__reduce__` would otherwise return."""

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (dumps(self, CpuPickler),)

    def __deepcopy__(self, memo: object) -> Self:
        return _clone(self)


class _Memory:
    def __init__(self, data: Tensor) -> None:
        self._data = data

    def __reduce__(self) -> tuple[object, ...]:
        return torch.tensor, (self._data.numpy(force=True),)


def _view(
    memory: Tensor,
    place: tuple[int, tuple[int, ...], tuple[int, ...]],
    dtype: torch.dtype,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(memory.cpu().untyped_storage(), *place)
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Tensor, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)


def _clone(value: _Value) -> _Value:
    """A copy on the CPU for this process. It shares classes and plain functions, so their globals need not pickle."""
    shared: list[object] = []

    class Sharing(CpuPickler):
        def persistent_id(self, item: object) -> int | None:
            if isinstance(item, type) or (type(item) is FunctionType and not (item.__closure__ or item.__defaults__)):
                shared.append(item)
                return len(shared) - 1
            return None

    class Loader(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return shared[index]

    Sharing(file := io.BytesIO(), 4).dump(value)
    twin: _Value = Loader(io.BytesIO(file.getvalue())).load()
    return twin
