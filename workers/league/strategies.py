"""Finds the StrategySpecs that a mapping function can return, so that changes to them can be followed."""

import gc
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import NamedTuple, cast

from headrace.core.process.code_names import code_names
from headrace.policies.strategy import StrategySpec

# A function may lead to all of a program, and what it uses is near.
_MOST_OBJECTS = 20_000
_MOST_FROM_ONE = 500
_DEEPEST = 8


class Found(NamedTuple):
    strategies: list[StrategySpec]
    """The nearest first."""
    paths: list[tuple[object, ...]]
    """For each reference to one of them, the objects that lead from the function to it."""

    def references(self) -> list[int]:
        """The strategies' identities, once for each place that holds one."""
        return [id(path[-1]) for path in self.paths]

    def is_in_place(self) -> bool:
        """False if a strategy may have been replaced, as by an assignment. It is much quicker than a new search."""
        holders = {id(holder): holder for path in self.paths for holder in path[:-1]}
        referents = {key: _referents(holder) for key, holder in holders.items()}
        held = {key: set(map(id, own)) for key, own in referents.items()}
        if not all(id(value) in held[id(holder)] for path in self.paths for holder, value in pairwise(path)):
            return False
        direct = dict.fromkeys(id(path[-2]) for path in self.paths)
        return [id(one) for key in direct for one in referents[key] if _is_strategy(one)] == self.references()


def _is_strategy(value: object) -> bool:
    return issubclass(type(value), StrategySpec)  # `isinstance` would run the code of a proxy's `__class__`.


def strategies_in(function: object) -> Found:
    """Those in its closure, its defaults, the globals that it names, its own object, and so on."""
    found, seen = Found([], []), {id(function): function}
    waiting: deque[tuple[object, ...]] = deque([(function,)])
    while waiting:
        path = waiting.popleft()
        # A long history that the function's object keeps must not use up the search.
        room = min(_MOST_FROM_ONE, _MOST_OBJECTS - len(seen)) if len(path) < _DEEPEST else 0
        for other in _referents(path[-1]):
            if _is_strategy(other):
                if id(other) not in seen:
                    seen[id(other)] = other
                    found.strategies.append(cast("StrategySpec", other))
                found.paths.append((*path, other))
            elif room > 0 and id(other) not in seen and gc.is_tracked(other):
                seen[id(other)], room = other, room - 1
                waiting.append((*path, other))
    return found


def _referents(value: object) -> Sequence[object]:
    """A module holds far too much, so only the names that a function's code has are looked up in one."""
    if type(value) is FunctionType:
        names = list(dict.fromkeys(code_names(value.__code__)))
        near = [value.__globals__[name] for name in names if name in value.__globals__]
        near += gc.get_referents(*value.__closure__ or ())
        modules = [vars(one) for one in near if issubclass(type(one), ModuleType)]
        near += [module[name] for module in modules for name in names if name in module]
        return [*near, value.__defaults__, value.__kwdefaults__]
    if issubclass(type(value), ModuleType):
        return ()
    if issubclass(type(value), type):
        return list(vars(value).values())
    return gc.get_referents(value)


def contents(strategy: StrategySpec) -> tuple[object, ...]:
    """Equal for as long as it draws alike."""
    shares = strategy.probabilities
    return tuple(strategy.policy_ids), None if shares is None else tuple(shares), strategy.shared


def take_over(function: object, sent: Sequence[StrategySpec]) -> None:
    """Makes the strategies of a function that has come from another process equal to those that were sent with it.

    That is for those in a library's modules, whose globals are not sent.
    """
    own = strategies_in(function).strategies
    unused = [one for one in sent if not any(one is other for other in own)]
    unmatched = []
    for strategy in [one for one in own if not any(one is other for other in sent)]:
        if alike := [one for one in unused if one.id == strategy.id]:
            unused = [one for one in unused if one is not alike[0]]
            vars(strategy).update(vars(alike[0]))
        else:
            unmatched.append(strategy)
    if len(unmatched) == len(unused):  # These were replaced by strategies with other ids.
        for strategy, replacement in zip(unmatched, unused, strict=True):
            vars(strategy).update(vars(replacement))
