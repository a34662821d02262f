"""Keeps the keys, passwords and signatures in URIs out of all that Headrace shows.

Every `HeadraceError` and every record of the `headrace` logger passes through here, so no message need take care.
"""

import logging
import re
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote, unquote

_MASK = "***"
_SECRET_NAME = r"[\w.-]*(?:sig|key|secret|pass|pwd|token|credential|auth|connection_string)[\w.-]*"
# `Path` makes one slash of the two after a scheme.
_URI = re.compile(r"(?<![\w+.-])[A-Za-z][\w+.-]+://?\S+")
# A password may hold slashes and @, so it reaches to the last @.
_USERINFO = re.compile(r"(?P<scheme>[\w+.-]+)://?(?P<userinfo>[^/:?]*:(?!//|:\w+://).*|[^/?]*)@", re.DOTALL)
# In Azure's URIs, the name before the @ is the container's.
_AZURE_SCHEMES = ("abfs", "abfss", "abs", "az", "wasb", "wasbs")
_QUERY_VALUE = re.compile(r"([?&][^=&?]*=)[^&'\"]+")
_SECRET_VALUE = re.compile(rf"[?&;]{_SECRET_NAME}=([^&]+)", re.IGNORECASE)
_SHORTEST_SECRET = 6
# From this length on, a string is no word or user name that an unrelated message might hold.
_SHORTEST_KEY = 12

_known_secrets: deque[str] = deque(maxlen=1024)


def note_secrets(uri: str, settings: Mapping[str, object] | None = None) -> None:
    """Call it before a URI and its filesystem's settings go to a library, whose errors may quote any part of them."""
    for secret in (*_secrets_in_uri(uri), *_secrets_in_settings(settings or {})):
        for form in (secret, unquote(secret), quote(secret, safe=""), *secret.split("/")):
            if len(form) >= _SHORTEST_SECRET and form not in _known_secrets:
                _known_secrets.append(form)


def _secrets_in_uri(uri: str) -> Iterator[str]:
    for part in uri.split("::"):  # fsspec chains URIs with "::".
        found = _USERINFO.match(part)
        if found and not _names_a_container(found):
            user, _, password = found["userinfo"].partition(":")
            yield password
            if len(user) >= _SHORTEST_KEY:
                yield user
    yield from _SECRET_VALUE.findall(uri)


def _secrets_in_settings(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets_in_settings(value)
        elif isinstance(value, str):
            yield from [value] if re.fullmatch(_SECRET_NAME, str(name), re.IGNORECASE) else _secrets_in_uri(value)


def _names_a_container(found: re.Match[str]) -> bool:
    return found["scheme"].lower() in _AZURE_SCHEMES and ":" not in found["userinfo"]


def redacted(text: str) -> str:
    """The text without the secrets that were noted, and without the user, password and query values of any URI."""
    for secret in sorted(_known_secrets.copy(), key=len, reverse=True):
        if len(secret) >= _SHORTEST_KEY:
            text = text.replace(secret, _MASK)
        elif secret in text:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _MASK, text)
    return _URI.sub(_masked_uri, text) if ":/" in text else text


def _masked_uri(uri: re.Match[str]) -> str:
    return _QUERY_VALUE.sub(rf"\1{_MASK}", _USERINFO.sub(_masked_userinfo, uri[0]))


def _masked_userinfo(found: re.Match[str]) -> str:
    return found[0] if _names_a_container(found) else f"{found['scheme']}://{_MASK}@"


def redact_error(error: BaseException | None) -> None:
    """Changes the error, and all that are chained to it, so that no traceback shows a secret."""
    waiting = [error]
    seen: set[int] = set()
    while waiting:
        error = waiting.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        waiting += [error.__cause__, error.__context__]
        if isinstance(error, BaseExceptionGroup):
            waiting += error.exceptions
        if _shows_a_secret(error):
            _redact_one(error)


def _shows_a_secret(error: BaseException) -> bool:
    shown = "".join(traceback.format_exception_only(error))  # Unlike `str`, it outlasts a faulty `__str__`.
    return redacted(shown) != shown


def _redact_one(error: BaseException) -> None:
    error.args = tuple(map(_redacted_value, error.args))
    if hasattr(error, "__notes__"):
        error.__notes__ = [redacted(str(note)) for note in error.__notes__]
    if isinstance(error, OSError):
        for name in ("strerror", "filename", "filename2"):
            if getattr(error, name) is not None:
                setattr(error, name, _redacted_value(getattr(error, name)))
    if _shows_a_secret(error):
        # Its class makes the text from attributes of its own, as aiohttp's do. A subclass can show another.
        kind = type(error)
        text = redacted(str(error))
        members = {"__slots__": (), "__module__": kind.__module__, "__str__": lambda _: text}
        members["__repr__"] = lambda _: f"{kind.__name__}({text!r})"
        with suppress(TypeError):  # A built-in class cannot be changed.
            error.__class__ = type(kind.__name__, (kind,), members)


def _redacted_value(value: object) -> object:
    """Anything but text stays what it is, unless it shows a secret."""
    text = value if isinstance(value, str) else repr(value)
    return value if redacted(text) == text else redacted(text)


def _redact_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if redacted(message) != message:
        record.msg = redacted(message)
        record.args = ()
    if record.exc_info:
        redact_error(record.exc_info[1])
    return True


logging.getLogger("headrace").addFilter(_redact_record)
