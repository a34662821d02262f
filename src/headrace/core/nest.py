"""Nests: dicts, tuples and lists with arrays at their leaves.

dm-tree maps over nests. What it lacks is a structure that can be hashed and written as JSON, which is what
`flatten` gives: None for a leaf, else `(kind, keys, children)`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import tree
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[np.generic]
Nest: TypeAlias = Any
"""Its form follows from a space or a policy at run time, so a type checker must allow any use of it."""
Key: TypeAlias = str | int
Structure: TypeAlias = "tuple[str, Sequence[Key], Sequence[Structure]] | None"
STORABLE_KINDS = "biufcSU"
"""The kinds of dtype that can be sent or stored as raw bytes: flags, numbers and fixed-width strings."""


class RowSpec(NamedTuple):
    """What one row of a nest looks like: the structure, and each leaf's dtype and shape without the first axis."""

    structure: Structure
    dtypes: tuple[DType, ...]
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, arrays: Sequence[Array], structure: Structure) -> Self:
        """Takes what `flatten` returns."""
        return cls(structure, tuple([array.dtype for array in arrays]), tuple([array.shape[1:] for array in arrays]))

    def leaves(self) -> Iterator[tuple[tuple[Key, ...], DType, tuple[int, ...]]]:
        """The path, dtype and shape of each leaf."""
        return zip(paths(self.structure), self.dtypes, self.shapes, strict=True)

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in zip(self.dtypes, self.shapes, strict=True))

    def zeros(self, *leading_axes: int) -> list[Array]:
        """An array for each leaf."""
        return [np.zeros((*leading_axes, *shape), dtype) for dtype, shape in zip(self.dtypes, self.shapes, strict=True)]


def flatten(nest: Nest, sorted_levels: int = -1) -> tuple[list[Nest], Structure]:
    """Returns the leaves and the structure. Named tuples count as plain ones.

    Keys are sorted, so that the leaves of two nests pair up. Below the first `sorted_levels` levels, keys keep their
    order. Use that for a nest that is rebuilt for a policy, which may depend on the order.
    """
    leaves: list[Nest] = []
    return leaves, walk(nest, leaves, sorted_levels)


def walk(nest: Nest, leaves: list[Nest], levels: int) -> Structure:
    """As `flatten`, but it adds the leaves to a list."""
    if type(nest) is not np.ndarray:
        if type(nest) is dict or isinstance(nest, Mapping):
            keys = tuple(sorted(nest, key=str) if levels else nest)
            return "dict", keys, _walk_all([nest[key] for key in keys], leaves, levels)
        if isinstance(nest, tuple | list):
            return "list" if isinstance(nest, list) else "tuple", (), _walk_all(nest, leaves, levels)
    leaves.append(nest)
    return None


def _walk_all(items: Sequence[Nest], leaves: list[Nest], levels: int) -> tuple[Structure, ...]:
    if set(map(type, items)) == {np.ndarray}:  # A fast path: most columns are plain arrays.
        leaves += items
        return (None,) * len(items)
    return tuple([walk(item, leaves, levels and levels - 1) for item in items])


def unflatten(structure: Structure, leaves: Sequence[Nest]) -> Nest:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Nest]) -> Nest:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [next(leaves) if child is None else _build(child, leaves) for child in children]
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    return items if kind == "list" else tuple(items)


def in_order(nest: Nest, structure: Structure) -> Nest:
    """The nest with its keys in the structure's order, wherever the two have the same keys."""
    if structure is None:
        return nest
    _, keys, children = structure
    if isinstance(nest, Mapping) and nest.keys() == set(keys):
        return {key: in_order(nest[key], child) for key, child in zip(keys, children, strict=True)}
    if type(nest) is tuple and len(nest) == len(children):
        return tuple(map(in_order, nest, children))
    return nest


def paths(structure: Structure) -> list[tuple[Key, ...]]:
    """The keys and positions that lead to each leaf, in `flatten`'s order."""
    if structure is None:
        return [()]
    _, keys, children = structure
    return [
        (key, *rest) for key, child in zip(keys or range(len(children)), children, strict=True) for rest in paths(child)
    ]


def leaves(nest: Nest) -> list[Nest]:
    return flatten(nest)[0]


def map_leaves(function: Callable[..., object], nest: Nest, *others: Nest) -> Nest:
    if type(nest) is np.ndarray:
        return function(nest, *others)
    return tree.map_structure(function, nest, *others, check_types=False)


def take(nest: Nest, index: int | slice | Sequence[int] | Array) -> Nest:
    """Indexes every leaf. None stays None."""
    return None if nest is None else map_leaves(lambda leaf: leaf[index], nest)


def copy(nest: Nest) -> Nest:
    """A deep copy, quick for what nests usually hold."""
    if type(nest) is np.ndarray:
        return nest.copy()
    if type(nest) is dict:
        return {key: copy(item) for key, item in nest.items()}
    if type(nest) is tuple:
        return tuple(map(copy, nest))
    return nest if isinstance(nest, (np.generic, int, float, str)) else deepcopy(nest)


def stack(nests: Sequence[Nest]) -> Nest:
    return map_leaves(lambda *parts: np.stack(parts), *nests)


def concatenate(nests: Sequence[Nest]) -> Nest:
    return map_leaves(lambda *parts: np.concatenate(parts), *nests)


def where(rows: Array, chosen: Nest, otherwise: Nest) -> Nest:
    """A new nest with `chosen`'s values in the marked rows, and `otherwise`'s in the rest."""
    return map_leaves(lambda a, b: np.where(rows.reshape(-1, *[1] * (np.ndim(b) - 1)), a, b), chosen, otherwise)
