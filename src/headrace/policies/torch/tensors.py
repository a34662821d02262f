"""Small operations on tensors, and on nests of them."""

from collections.abc import Callable

import numpy as np
import torch

from headrace.core import nest
from headrace.core.nest import Array, Nest

_LARGEST_TYPICAL = 1e4


def map_tensors(function: Callable[..., Nest], value: Nest, *others: Nest) -> Nest:
    """As `nest.map_leaves`, with short cuts around dm-tree for a tensor, a plain tuple and an empty dict."""
    kind = type(value)
    if kind is torch.Tensor:
        return function(value, *others)
    if kind is tuple and all(type(other) is tuple for other in others):
        return tuple([map_tensors(function, *parts) for parts in zip(value, *others, strict=True)])
    if kind is dict and not value and not any(others):
        return {}
    return nest.map_leaves(function, value, *others)


def as_array(tensor: torch.Tensor) -> Array:
    """A view, wherever NumPy can read the tensor's memory."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy: the tensor may be a parameter, or a buffer that the module writes again."""
    return as_array(tensor).copy()


def where_rows(rows: torch.Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """As `nest.where`."""
    return map_tensors(lambda a, b: torch.where(rows.reshape(-1, *[1] * (b.ndim - 1)), a, b), chosen, otherwise)


def differing_rows(expected: Nest, found: Nest, tolerance: float) -> Array:
    """Flags the rows in which two nests of outputs differ by more than `tolerance`, relative to their size."""
    differs: Array = np.zeros(1, bool)
    for ours, theirs in zip(nest.leaves(expected), nest.leaves(found), strict=True):
        if ours is not None:
            # Rounding grows with an output's typical size. Masked logits are not typical.
            sizes = np.abs(ours[np.isfinite(ours)].astype(float))
            sizes = sizes[sizes < _LARGEST_TYPICAL]
            slack = tolerance * max(float(sizes.mean()) if sizes.size else 0, 0.1)
            close = np.isclose(theirs, ours, tolerance, slack, equal_nan=True)
            differs = differs | ~close.reshape(len(ours), -1).all(1)
    return differs


def as_tensor(value: Array | torch.Tensor) -> torch.Tensor:
    """An array is copied, since a module may work in place, and an observation is also the batch's."""
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else f"a {type(value).__name__}"
