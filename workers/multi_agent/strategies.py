"""Finds the StrategySpecs that a mapping function can return, so that changes to them can be followed."""

import gc
from collections import deque
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType

from headrace.policies.strategy import StrategySpec

# A function may lead to all of a program, and what it uses is near.
_MOST_OBJECTS = 20_000
_DEEPEST = 8


def strategies_in(function: object) -> list[StrategySpec]:
    """Those in its closure, its defaults, the globals that it names, its own object, and so on. The nearest first."""
    found: list[StrategySpec] = []
    seen, waiting = {id(function): function}, deque([(function, 0)])
    while waiting:
        value, depth = waiting.popleft()
        if isinstance(value, StrategySpec):
            found.append(value)
        elif depth < _DEEPEST:
            for other in _referents(value):
                if len(seen) >= _MOST_OBJECTS:
                    break
                if id(other) not in seen and gc.is_tracked(other):
                    seen[id(other)] = other
                    waiting.append((other, depth + 1))
    return found


def _referents(value: object) -> Sequence[object]:
    """A module holds far too much, so only the names that a function's code has are looked up in one."""
    if type(value) is FunctionType:
        names = list(dict.fromkeys(_names(value.__code__)))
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


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def contents(strategy: StrategySpec) -> tuple[object, ...]:
    """Equal for as long as it draws alike."""
    shares = strategy.probabilities
    return tuple(strategy.policy_ids), None if shares is None else tuple(shares), strategy.shared


def take_over(function: object, sent: Sequence[StrategySpec]) -> None:
    """Makes the strategies of a function that has come from another process equal to those that were sent with it.

    A function of a module is pickled as its name alone, so here it reads what the import made.
    """
    own = strategies_in(function)
    unused = [one for one in sent if not any(one is other for other in own)]
    for strategy in own:
        if not any(strategy is one for one in sent) and (alike := [one for one in unused if one.id == strategy.id]):
            unused = [one for one in unused if one is not alike[0]]
            vars(strategy).update(vars(alike[0]))
