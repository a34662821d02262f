"""Checks for options. Each returns the value or raises an error that names the option."""

import difflib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any, ParamSpec

from headrace.core.errors import MissingExtraError, OptionError, OptionTypeError

_P = ParamSpec("_P")


def whole_number(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        kind = OptionError if isinstance(value, float) and not math.isfinite(value) else OptionTypeError
        raise kind(f"{name} must be a whole number, not {value!r}.")
    if int(value) < minimum:
        raise OptionError(f"{name} must be at least {minimum}, not {value}.")
    if maximum is not None and int(value) > maximum:
        raise OptionError(f"{name} must be at most {maximum:,}, not {int(value):,}.")
    return int(value)


def real_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise OptionTypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        raise OptionError(f"{name} must be finite and {'zero or more' if allow_zero else 'above zero'}, not {value}.")
    return number


def fraction(name: str, value: object) -> float:
    if (number := real_number(name, value, allow_zero=True)) > 1:
        raise OptionError(f"{name} must be from 0 to 1, not {value}.")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionTypeError(f"{name} must be True or False, not {value!r}.")
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def refuse_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            guesses = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
            raise OptionTypeError(f"{owner} has no option {name!r}.{hint}")


def checks_keywords(init: Callable[_P, None]) -> Callable[_P, None]:
    """Makes an `__init__` answer an unknown keyword with `refuse_unknown`'s error, in place of Python's own."""
    owner = init.__qualname__.split(".")[-2]
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> None:
        refuse_unknown(owner, kwargs, known)
        init(*args, **kwargs)

    return checked


def require(module: str, extra: str) -> Any:
    """Imports a module that an extra provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, from the extra headrace[{extra}] ({error}). "
            f'In a clone of Headrace, run: pip install ".[{extra}]"'
        ) from error
