"""Reads the parts of an env's `info` that reach the learner: the `info_keys`, and an episode's last scalars."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from headrace.core.batch.dtypes import holds
from headrace.core.batch.episodes import Path
from headrace.core.errors import BatchError, OptionError, OptionTypeError
from headrace.core.nest import Array, DType, Nest
from headrace.core.spaces.infos import stays_whole

InfoKeys: TypeAlias = Mapping[str, object] | Collection[str]
"""The value that fills each key's gaps, or just the keys."""
DEEPEST_INFO = 8
"""Nested dicts are read only so deep, since an info may hold itself."""
_LONGEST_STRING = 200
"""A longer string stays out of `Episode.info`, since many thousands of episodes may wait to be popped."""


class InfoKey:
    """One column under `batch["info"]`."""

    def __init__(self, path: tuple[str, ...], fill: object) -> None:
        self.path = path
        self.name = "info" + "".join(f"[{key!r}]" for key in path)
        try:
            self.fill = np.array(fill)
        except ValueError:
            self.fill = np.array(None)
        if self.fill.dtype.kind not in "biufU" or not self.fill.size:
            raise OptionTypeError(f"info_keys must give {self.name} a number, flag, string or array, not {fill!r}.")
        self.seen = False
        self._safe: set[DType] = set()
        """The dtypes of which every value fits the column."""

    def checked(self, values: Array) -> Array:
        """Takes a row for each env that gave the key. Raises unless the key's column can hold them exactly."""
        dtype = self.fill.dtype
        shape = self.fill.shape
        if values.shape[1:] != shape:
            if values.size != len(values) or self.fill.size != 1:
                raise self._misfit(f"has shape {values.shape[1:]}")
            values = values.reshape(-1, *shape)
        if values.dtype not in self._safe:
            kinds = values.dtype.kind + dtype.kind
            if kinds in ("if", "uf"):
                self._check_whole(values)
            elif kinds in ("UU", "bf", "ff") or ("U" not in kinds and np.can_cast(values.dtype, dtype)):
                self._safe.add(values.dtype)
            elif not holds(dtype, values):
                raise self._misfit(f"holds {values.tolist()!r:.200}")
        self.seen = True
        return values

    def _check_whole(self, values: Array) -> None:
        if not stays_whole(self.fill.dtype, values):
            raise BatchError(
                f"The env's {self.name} holds the whole numbers {values.tolist()!r:.200}, which its column of "
                f"{self.fill.dtype} would round. Give info_keys a whole number for the gaps, which makes the column "
                f"int64: {{{self.path[-1]!r}: -1}}."
            )

    def _misfit(self, problem: str) -> BatchError:
        return BatchError(
            f"The env's {self.name} {problem}, but info_keys makes it {self.fill.dtype} of shape {self.fill.shape}. "
            "Give info_keys a value of the right type and shape for it."
        )

    def gaps(self, count: int) -> Array:
        return np.full((count, *self.fill.shape), self.fill)

    def with_gaps(self, values: Array, given: Array) -> Array:
        """`values` are those of the rows that `given` marks."""
        column = self.gaps(len(given))
        if len(values):
            values = self.checked(values)
            if values.dtype.kind == "U":
                column = column.astype(np.promote_types(column.dtype, values.dtype))
            column[given] = values
        return column

    def read(self, infos: Sequence[Nest]) -> Array:
        """A row for each info. None counts as a gap."""
        values = infos
        for key in self.path:
            values = [info.get(key) if type(info) is dict or isinstance(info, Mapping) else None for info in values]
        given = [value for value in values if value is not None]
        try:
            array = np.array(given)
        except (TypeError, ValueError) as error:
            raise self._misfit(f"is no array of one shape ({error})") from error
        if array.dtype.kind == "O" or (array.dtype.kind == "f" and len(set(map(type, given))) > 1):
            return self._read_each(values)
        if len(given) == len(values):
            return self.checked(array)
        return self.with_gaps(array, np.array([value is not None for value in values]))

    def _read_each(self, values: Sequence[Nest]) -> Array:
        """For values of several types, of which one array might round the whole numbers."""
        column = self.gaps(len(values))
        for row, value in enumerate(values):
            if value is not None:
                column[row] = self.checked(np.array([value]))[0]
        return column


class InfoColumns:
    """The option `info_keys`, checked."""

    def __init__(self, given: InfoKeys | None) -> None:
        if isinstance(given, str | bytes) or not isinstance(given, Collection | None):
            raise OptionTypeError(f"info_keys must be a list of keys, or a dict of values for gaps, not {given!r}.")
        fills = given.items() if isinstance(given, Mapping) else [(key, np.float32("nan")) for key in given or ()]
        self.keys = list({key.path: key for key in _keys((), fills)}.values())

    def nested(self, columns: Sequence[Nest]) -> dict[str, Nest]:
        """Takes a column for each key, and nests them as the keys are nested."""
        info: dict[str, Nest] = {}
        for key, column in zip(self.keys, columns, strict=True):
            holder = info
            for parent in key.path[:-1]:
                holder = holder.setdefault(parent, {})
            holder[key.path[-1]] = column
        return info

    def unseen(self) -> list[str]:
        return [key.name for key in self.keys if not key.seen]


def _keys(parents: tuple[str, ...], fills: Collection[tuple[object, object]]) -> Iterator[InfoKey]:
    for name, fill in fills:
        if not isinstance(name, str):
            raise OptionTypeError(f"The keys of info_keys must be strings, not {name!r}.")
        if isinstance(fill, Mapping) and not (fill and len(parents) < DEEPEST_INFO):
            raise OptionError(f"info_keys[{name!r}] must hold some keys, no more than {DEEPEST_INFO} deep.")
        path = (*parents, name)
        yield from _keys(path, fill.items()) if isinstance(fill, Mapping) else [InfoKey(path, fill)]


def is_plain_key(key: Hashable) -> bool:
    """A key of any other type might fail to unpickle in the learner's process."""
    return type(key) in (str, int)


def scalars_in(info: Nest, parents: Path) -> Iterator[tuple[Path, object]]:
    """The numbers, flags and short strings in one env's info, at any depth, as Python's own types."""
    if not isinstance(info, Mapping) or len(parents) > DEEPEST_INFO:
        return
    for key, value in info.items():
        if not is_plain_key(key) or value is info:
            continue
        if isinstance(value, np.ndarray | np.generic):
            if value.shape not in ((), (1,)) or value.dtype.kind not in "biufU":
                continue
            value = value.item()
        if isinstance(value, int | float):
            yield (*parents, key), value if type(value) is bool else value + 0  # An enum's member becomes its value.
        elif not isinstance(value, str):
            yield from scalars_in(value, (*parents, key))
        elif len(value) <= _LONGEST_STRING:
            yield (*parents, key), "".join(value)  # The same for an enum of strings.
