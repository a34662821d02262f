"""Switches a module between training and evaluation mode, for good or for one call."""

import inspect
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar, get_args

import torch
from torch import nn

from headrace.core.errors import OptionError
from headrace.policies.torch.copying import is_wrapper, unwrap

_Result = TypeVar("_Result")
ModuleMode: TypeAlias = Literal["eval", "train", "mixed"]


class Modes:
    """`eval()` and `train()` are slow, so they are called only on layers for which they do more than set a flag."""

    def __init__(self, module: nn.Module) -> None:
        self._flagged: list[nn.Module] = []
        """The layers whose mode is only their `training` flag."""
        self._switched: list[nn.Module] = []
        """The outermost layers that have a `train` or `eval` of their own."""
        self._outermost = unwrap(module)
        self._sort(module)
        # A frozen TorchScript module has no mode.
        self._below = [layer for top in self._switched for layer in top.modules() if hasattr(layer, "training")]

    def _sort(self, layer: nn.Module) -> None:
        if not is_wrapper(layer):
            if isinstance(layer, torch.jit.ScriptModule) or _has_own_switch(layer):
                self._switched.append(layer)
                return
            self._flagged.append(layer)
        for child in layer.children():
            self._sort(child)

    def evaluating(self, function: Callable[..., _Result], *args: object) -> _Result:
        flagged = [vars(layer) for layer in self._flagged if layer.training]
        for attributes in flagged:
            attributes["training"] = False
        try:
            return self._switching(function, *args) if self._switched else function(*args)
        finally:
            for attributes in flagged:
                attributes["training"] = True

    def _switching(self, function: Callable[..., _Result], *args: object) -> _Result:
        modes = [layer.training for layer in self._below]
        if not any(modes):
            return function(*args)
        try:
            for layer in self._switched:
                layer.eval()
            return function(*args)
        finally:
            for layer, mode in zip(self._below, modes, strict=True):  # Parents come before their children.
                if layer.training != mode:
                    layer.train(mode)

    def stay_in_evaluation(self) -> None:
        for layer in self._flagged:
            layer.training = False
        for layer in self._switched:
            layer.eval()

    def stay_in_training(self) -> None:
        for layer in self._flagged:
            layer.training = True
        for layer in self._switched:
            layer.train()

    def flags(self) -> tuple[bool, ...]:
        """Whether each layer is in training mode, the outermost first."""
        return tuple(layer.training for layer in (*self._flagged, *self._below))

    def enter(self, mode: ModuleMode | None) -> None:
        """Puts the module in the chosen mode for learning. It stays so, since a backward pass may run layers again."""
        if mode == "eval":
            self.stay_in_evaluation()
            for layer in self._flagged:
                # cuDNN has no backward pass in evaluation mode, and without dropout the modes are the same.
                if type(layer) in (nn.LSTM, nn.GRU, nn.RNN) and not layer.dropout:
                    layer.training = True
        elif mode == "train" and not getattr(self._outermost, "training", True):
            self.stay_in_training()  # If the module is in training mode already, layers that the user froze stay so.


def module_mode(given: object) -> ModuleMode | None:
    for mode in (None, *get_args(ModuleMode)):
        if given == mode:
            return mode
    raise OptionError(f'module_mode must be "eval", "train" or "mixed", not {given!r}.')


def _has_own_switch(layer: nn.Module) -> bool:
    """Whether it overrides `train(mode)` or `eval()`. A `train(batch)` that takes a learning step does not count."""
    if type(layer).train is nn.Module.train and type(layer).eval is nn.Module.eval:
        return False
    train = inspect.signature(layer.train)
    try:
        inspect.signature(layer.eval).bind()
        first = train.parameters[next(iter(train.bind(False).arguments))]
    except TypeError:
        return False
    is_flag = type(first.default) is bool or first.annotation in (bool, "bool")
    return is_flag or first.kind is first.VAR_POSITIONAL or first.name in ("mode", "training", "train", "flag")


def refuse_traced_training(module: nn.Module) -> None:
    """A trace keeps the mode in which it was made."""
    if not isinstance(module, torch.jit.ScriptModule):
        for child in module.children():
            refuse_traced_training(child)
    elif hasattr(module, "forward"):
        graph = module.inlined_graph
        for kind, flag in (("dropout", "train"), ("feature_dropout", "train"), ("batch_norm", "training")):
            for node in graph.findAllNodes(f"aten::{kind}"):  # type: ignore[attr-defined]
                if node.namedInput(flag).toIValue() is True and (flag != "train" or node.namedInput("p").toIValue()):
                    raise OptionError(
                        f"This TorchScript module's {kind} is fixed in training mode, so it cannot act in evaluation "
                        "mode. Call eval() before torch.jit.trace, or use torch.jit.script."
                    )
