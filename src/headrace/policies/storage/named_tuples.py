"""Which tuples of a state are named ones, such as an optax optimiser's.

A stored name is matched against the named tuples that this process has defined. Nothing is imported, and no code of the
class runs.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from headrace.core.nest import Nest
from headrace.policies.storage.names import name_of

Names: TypeAlias = dict[str, tuple[str, list[str]]]
"""A class's name and fields, by the tuple's number. Tuples are counted from 0 in the order in which they open."""
_Tuple: TypeAlias = tuple[object, ...]


def _fields(kind: type) -> list[str] | None:
    """`n_fields` marks the likes of `os.stat_result`, which are written in C."""
    return list(kind.__match_args__) if hasattr(kind, "__match_args__") and not hasattr(kind, "n_fields") else None


def _map(value: Nest, numbers: Iterator[int], visit: Callable[[str, type, _Tuple], _Tuple]) -> Nest:
    if isinstance(value, tuple):
        return visit(str(next(numbers)), type(value), tuple([_map(item, numbers, visit) for item in value]))
    if isinstance(value, list):
        return [_map(item, numbers, visit) for item in value]
    return {key: _map(item, numbers, visit) for key, item in value.items()} if isinstance(value, Mapping) else value


def names_in(state: Nest) -> Names:
    names: Names = {}

    def note(number: str, kind: type, items: _Tuple) -> _Tuple:
        if (fields := _fields(kind)) is not None:
            names[number] = name_of(kind), fields
        return items

    _map(state, itertools.count(), note)
    return names


def with_names(state: Nest, names: Names, quiet: bool) -> Nest:
    """A tuple whose class is not found stays plain."""
    kinds: list[type[_Tuple]] = [tuple]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = {key: _find(kinds, *key) for key in {(name, *fields) for name, fields in names.values()}}
    if not quiet and (missing := [key[0] for key, kind in found.items() if kind is None]):
        warnings.warn(
            f"The state holds the named tuples {missing}, but no class has that name and those fields, so they come "
            "back as plain tuples. Import their modules before loading.",
            stacklevel=2,
        )

    def named(number: str, _: type, items: _Tuple) -> _Tuple:
        if number not in names:
            return items
        name, fields = names[number]
        if len(fields) != len(items):
            raise ValueError(f"{name} has {len(fields)} fields, but {len(items)} values")
        return tuple.__new__(found[name, *fields] or tuple, items)

    return _map(state, itertools.count(), named)


def _find(kinds: list[type[_Tuple]], name: str, *fields: str) -> type[_Tuple] | None:
    """The newest of that name. One that has moved to another module matches by its last name, if no other does."""
    last = name.partition(":")[2].rpartition(".")[2]
    alike = [kind for kind in kinds if kind.__name__ == last and _fields(kind) == list(fields)]
    exact = [kind for kind in alike if name_of(kind) == name]
    return exact[-1] if exact else alike[0] if len(alike) == 1 else None
