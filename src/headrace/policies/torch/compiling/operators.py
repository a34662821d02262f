"""Spells out the operators that the ONNX exporter gets wrong at their edges, in others that it gets right."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def with_exact_operators(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    aten = torch.ops.aten
    exact: dict[Any, Callable[..., Tensor]] = {
        aten.atan2.default: _atan2,
        aten.arctan2.default: _atan2,
        aten.scaled_dot_product_attention.default: _attention,
    }
    used = {node.target for node in program.graph.nodes}
    return program.run_decompositions(exact) if used & exact.keys() else program


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's gives -pi in the place of pi on the negative axis."""
    dtype = (y / x).dtype
    y, x = y.to(dtype), x.to(dtype)
    angle = torch.where(y == 0, 0, torch.atan(y / x))
    turned = torch.where(_has_minus_sign(y), angle - math.pi, angle + math.pi)
    return torch.where(_has_minus_sign(x), turned, angle)


def _has_minus_sign(x: Tensor) -> Tensor:
    """True of -0.0 too. ONNX has no operator for that."""
    return (x < 0) | (x.reciprocal() < 0)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Where the mask hides every key, torch gives zeros, and the exporter's the mean of the values or NaN.

    A module that drops out in evaluation mode has been refused by now.
    """
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return scores.softmax(-1) @ value
    scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    sees_nothing = scores.amax(-1, keepdim=True) == -math.inf
    return torch.where(sees_nothing, 0, scores.softmax(-1)) @ value
