"""The code that a module runs, which neither its weights nor its attributes hold: its layers' classes and its hooks."""

from collections.abc import Mapping

from torch import nn


def code_of(module: nn.Module) -> dict[str, str]:
    """An outline of each layer's code, by its dotted name."""
    return {path or "the module itself": _outline(part) for path, part in module.named_modules()}


def _outline(part: nn.Module) -> str:
    hooks = len(part._forward_pre_hooks), len(part._forward_hooks)  # noqa: SLF001 (torch has no public way to ask)
    functions = sorted(name for name, value in vars(part).items() if callable(value))
    return f"{type(part).__qualname__} {hooks} {[(name, _name(vars(part)[name])) for name in functions]}"


def _name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def changed_since(module: nn.Module, earlier: Mapping[str, str]) -> list[str]:
    """The layers that were added, removed, replaced or hooked since `code_of` gave `earlier`."""
    now = code_of(module)
    return [path for path in {**earlier, **now} if now.get(path) != earlier.get(path)]
