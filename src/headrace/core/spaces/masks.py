"""The one form in which a policy gets an action mask: flags, true where a choice is allowed, nested as the actions.

An env may give any form that Gymnasium's `space.sample(mask)` takes, or these flags themselves. An array of another
shape is passed on as flags, since a policy of the user's may have its own use for it.
"""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.infos import keys_without_marks
from headrace.core.spaces.values import Lead, Space, parts_of

MASKABLE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text, spaces.Dict, spaces.Tuple)


def mask_of_one(space: Space | None, obs: Nest, info: object) -> Nest:
    """The mask in one observation or its info, without a batch axis. None if there is none."""
    for holder in (obs, info):
        if isinstance(holder, Mapping) and (mask := holder.get("action_mask")) is not None:
            return read_mask(space, mask, ())
    return None


def mask_of_batch(space: Space | None, obs: Nest, info: Mapping[str, Nest], rows: int) -> Nest:
    """The same for a vector env. A row without a mask allows everything."""
    holder = obs if isinstance(obs, Mapping) and "action_mask" in obs else info
    if (mask := holder.get("action_mask")) is None:
        return None
    if not isinstance(space, MASKABLE) and all(row is None for row in mask):
        return None
    return _entry(space, holder, "action_mask", (rows,))


def allow_all(mask: Nest, rows: Array) -> None:
    for leaf in [mask] if type(mask) is np.ndarray else nest.leaves(mask):
        leaf[rows] = True


def read_mask(space: Space | None, mask: Nest, lead: Lead) -> Nest:
    """A mask in any form, as new arrays of flags."""
    if type(mask) is np.ndarray and mask.dtype.kind != "O":
        return _read_array(space, mask, lead)
    if isinstance(mask, list) and isinstance(space, spaces.Tuple) and not all(map(np.isscalar, mask)):
        mask = tuple(mask)
    if lead and isinstance(mask, np.ndarray | list):  # Gymnasium gathers all but arrays and dicts row by row.
        return _read_rows(space, list(mask))
    if isinstance(space, spaces.Text):
        return _read_text(space, mask, lead)
    parts = parts_of(space) if space is not None else None
    if parts is not None and isinstance(mask, Mapping | tuple | None):
        return _read_parts(space, dict(parts), mask, lead)
    if mask is None:
        return np.ones((*lead, _width(space)), bool)
    if isinstance(mask, Mapping):
        return {key: _entry(None, mask, key, lead) for key in keys_without_marks(mask)}
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return _joined(space, mask, lead)
    return _read_array(space, np.asarray(mask), lead)


def _width(space: Space | None) -> int:
    """A part that offers no choice, such as a Box, has one flag, since a column cannot hold None."""
    if isinstance(space, spaces.MultiBinary):
        return 2 * spaces.flatdim(space)
    return spaces.flatdim(space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else 1


def _read_array(space: Space | None, mask: Array, lead: Lead) -> Array:
    kind = mask.dtype.kind
    if kind not in "biuf" or mask.shape[: len(lead)] != lead:
        rows = f" for each of {lead[0]} rows" if lead else ""
        raise OptionError(f"action_mask has shape {list(mask.shape)} and dtype {mask.dtype}, but needs flags{rows}.")
    if kind == "b" or not mask.size:
        return mask.astype(bool)
    # `argmin` takes a third of the time of `min`, and finds NaN too.
    if not mask.item(mask.argmin()) >= 0 or (kind == "f" and mask.item(mask.argmax()) == np.inf):
        raise OptionError(
            f"action_mask holds values from {mask.min()} to {mask.max()}, as an additive mask does, but must be 1 "
            "where an action is allowed and 0 where it is not. For an additive one, give `mask == 0`."
        )
    if type(space) is spaces.MultiBinary and mask.shape[len(lead) :] == space.shape:
        # For Gymnasium, 0 and 1 fix an entry at that value, and 2 leaves it free.
        return np.stack([mask != 1, mask != 0], axis=-1).reshape(*lead, -1)
    return mask.astype(bool)


def _read_rows(space: Space | None, rows: list[Nest]) -> Nest:
    masks = [None if row is None else read_mask(space, row, ()) for row in rows]
    given = [mask for mask in masks if mask is not None] or [read_mask(space, None, ())]
    anything = nest.map_leaves(np.ones_like, given[0])
    masks = [anything if mask is None else mask for mask in masks]
    try:
        return np.array(masks) if type(anything) is np.ndarray else nest.stack(masks)
    except (ValueError, TypeError) as error:
        raise OptionError(f"action_mask has another form in some rows than in others: {error}") from error


def _entry(space: Space | None, holder: Mapping[Nest, Nest], key: Nest, lead: Lead) -> Nest:
    """A vector env's info marks, under `_key`, the rows that have the key."""
    mask = read_mask(space, holder.get(key), lead)
    present = holder.get(f"_{key}") if lead else None
    if present is not None and np.count_nonzero(present) < lead[0]:
        allow_all(mask, np.logical_not(present))
    return mask


def _read_parts(space: Space | None, parts: Mapping[Nest, Space], mask: Nest, lead: Lead) -> Nest:
    given = mask if isinstance(mask, Mapping) else dict(enumerate(mask or ()))
    keys = keys_without_marks(given)
    if any(key not in parts for key in keys) or (isinstance(mask, tuple) and len(mask) != len(parts)):
        raise OptionError(f"action_mask has the parts {keys}, but the actions have {list(parts)}.")
    masks = {key: _entry(part, given, key, lead) for key, part in parts.items()}
    return masks if isinstance(space, spaces.Dict) else tuple(masks.values())


def _joined(space: Space | None, mask: Nest, lead: Lead) -> Array:
    """A MultiDiscrete's mask has an array for each entry, in tuples nested as its `nvec` is."""
    parts = _entries(mask, lead)
    widths = [part.shape[-1] for part in parts]
    counts = space.nvec.ravel().tolist() if isinstance(space, spaces.MultiDiscrete) else []
    if len(widths) == len(counts) and widths != counts:
        raise OptionError(f"action_mask has parts of {widths} flags, but the actions are {space}.")
    return _read_array(space, np.concatenate(parts, axis=-1), lead)


def _entries(mask: Nest, lead: Lead) -> list[Array]:
    if isinstance(mask, tuple if lead else (tuple, list)) and len(mask) and not np.isscalar(mask[0]):
        return [entry for part in mask for entry in _entries(part, lead)]
    return [np.atleast_1d(mask)]


def _read_text(space: spaces.Text, mask: Nest, lead: Lead) -> tuple[Array, Array]:
    """From `(length, characters)`, either of which may be None, to a flag for each length from 0 and each character."""
    if mask is not None and not (isinstance(mask, tuple) and len(mask) == 2):
        raise OptionError(f"The action_mask of a Text space must be (length, characters), not {mask!r}.")
    length, characters = mask or (None, None)
    lengths = np.arange(space.max_length + 1)
    if length is None or np.ndim(length) == len(lead):
        chosen = np.ones((*lead, len(lengths)), bool) if length is None else np.equal.outer(length, lengths)
        if not chosen[..., space.min_length :].any(axis=-1).all():
            raise OptionError(f"action_mask asks for a length of {length}, but the actions are {space}.")
        length = chosen
    return read_mask(None, length, lead), read_mask(spaces.Discrete(len(space.character_set)), characters, lead)
