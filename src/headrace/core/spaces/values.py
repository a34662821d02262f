"""Batches of values from Gymnasium spaces."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces

from headrace.core.errors import OptionError
from headrace.core.nest import Array, Key, Nest, Structure

Space: TypeAlias = spaces.Space[Any]
Lead: TypeAlias = tuple[int, ...]
"""The axes before those of one value: `(rows,)`, or `()` without a batch axis."""
Clip: TypeAlias = Callable[[Nest], Nest]


def parts_of(space: Space) -> list[tuple[Key, Space]] | None:
    """The keys or positions of a Dict or Tuple, each with its space. None for any other space."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def structure_of(space: Space) -> Structure:
    """The structure of the space's values, with the keys in the space's order."""
    if (parts := parts_of(space)) is None:
        return None
    children = tuple(structure_of(part) for _, part in parts)
    return ("dict", tuple(dict(parts)), children) if isinstance(space, spaces.Dict) else ("tuple", (), children)


def leaf_spaces(space: Space, name: str) -> dict[str, Space]:
    """The spaces that are no Dict or Tuple, by names such as `obs['goal'][0]`."""
    if (parts := parts_of(space)) is None:
        return {name: space}
    return {path: leaf for key, part in parts for path, leaf in leaf_spaces(part, f"{name}[{key!r}]").items()}


def is_text(space: Space) -> bool:
    """True of Text, and of any other space of strings, such as MiniGrid's missions."""
    return isinstance(space, gymnasium.Space) and space.dtype is not None and space.dtype.kind == "U"


def same_space(first: Space, second: Space) -> bool:
    """Whether the spaces are equal but for their order of keys, and for which strings a custom space of text holds.

    Each MiniGrid task has missions of its own, and Headrace reads nothing of such a space but that it holds strings.
    """
    ours = leaf_spaces(first, "")
    theirs = leaf_spaces(second, "")
    return ours.keys() == theirs.keys() and all(_same_leaf(ours[name], theirs[name]) for name in ours)


def _same_leaf(first: Space, second: Space) -> bool:
    are_custom_text = all(is_text(space) and not isinstance(space, spaces.Text) for space in (first, second))
    return are_custom_text or first == second


def count_rows(batch: Nest) -> int:
    while isinstance(batch, (tuple, Mapping)):
        batch = batch[0] if isinstance(batch, tuple) else next(iter(batch.values()))
    return len(batch)


def _without_text(space: Space) -> list[tuple[Key, Space]]:
    return [(key, part) for key, part in parts_of(space) or () if not is_text(part)]


def flat_size(space: Space, where: str = "") -> int:
    """The text parts of a Dict or Tuple are left out, with a warning."""
    if (parts := parts_of(space)) is not None:
        numeric = _without_text(space) or parts
        if text := [key for key, _ in parts if key not in dict(numeric)]:
            warnings.warn(f"Flattening leaves out the text in {text}, so this policy does not see it.", stacklevel=2)
        return sum(flat_size(part, f"{where}[{key!r}]") for key, part in numeric)
    if isinstance(space, spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete):
        return int(spaces.flatdim(space))
    raise OptionError(
        f"{space}{where and f' at {where}'} cannot be flattened. Box, Discrete, MultiDiscrete, MultiBinary, and Dicts "
        "and Tuples of them can."
    )


def flat_space(space: Space) -> spaces.Box:
    flat_size(space)
    if parts := _without_text(space):
        space = spaces.Tuple([flat_space(part) for _, part in parts])
    box = spaces.flatten_space(space)
    assert isinstance(box, spaces.Box)
    with np.errstate(over="ignore"):  # A float64 bound beyond float32's range is rightly infinite.
        return spaces.Box(box.low.astype(np.float32), box.high.astype(np.float32))


def flatten_rows(space: Space, batch: Nest) -> Array:
    """`[n, flat_size]` float32, in the order of `gymnasium.spaces.flatten`. Choices become one-hot."""
    if isinstance(space, (spaces.Box, spaces.MultiBinary)):
        return np.asarray(batch, np.float32).reshape(len(batch), math.prod(space.shape))
    if isinstance(space, spaces.Discrete):
        return np.asarray(np.equal.outer(np.asarray(batch) - space.start, np.arange(space.n)), np.float32)
    if isinstance(space, spaces.MultiDiscrete):
        choices = (np.asarray(batch) - space.start).reshape(len(batch), space.nvec.size)
        columns = [np.equal.outer(choices[:, index], np.arange(n)) for index, n in enumerate(space.nvec.flat)]
        return np.concatenate(columns, axis=1, dtype=np.float32)
    return np.concatenate([flatten_rows(part, batch[key]) for key, part in _without_text(space)], axis=1)


def clipper(space: Space | None) -> Clip | None:
    """A function that clips every Box in a batch of actions to its bounds. None if there is no Box."""
    if isinstance(space, spaces.Box):
        return partial(_clip_box, space.low, space.high)
    clips = {key: clipper(part) for key, part in (parts_of(space) if space is not None else None) or ()}
    return partial(_clip_parts, clips, isinstance(space, spaces.Dict)) if any(clips.values()) else None


def _clip_box(low: Array, high: Array, actions: Array) -> Nest:
    return np.minimum(np.maximum(actions, low), high).astype(low.dtype, copy=False)  # `np.clip` is slower.


def _clip_parts(clips: Mapping[Key, Clip | None], as_dict: bool, actions: Nest) -> Nest:
    clipped = {key: clip(actions[key]) if clip else actions[key] for key, clip in clips.items()}
    return clipped if as_dict else tuple(clipped.values())
