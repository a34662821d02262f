"""Every error that Headrace raises on purpose."""

import sys

from headrace.core.redaction import redact_error, redacted


class HeadraceError(Exception):
    """The base of all Headrace's errors. Each is also the built-in error that fits, such as a ValueError.

    Neither it nor the errors that led to it show the keys, passwords or signatures in a URI.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*[redacted(arg) if isinstance(arg, str) else arg for arg in args])
        redact_error(sys.exception())  # The error being handled will be this one's cause or context.


class OptionError(HeadraceError, ValueError):
    """An option or argument has a value that cannot work."""


class OptionTypeError(HeadraceError, TypeError):
    """An option is unknown, or of the wrong type."""


class BatchError(HeadraceError, ValueError):
    """Columns do not fit together, or a compressed block is damaged."""


class StorageError(HeadraceError, ValueError):
    """A checkpoint, recording or saved state cannot be read or written."""


class MissingExtraError(HeadraceError, ImportError):
    """A feature needs an extra that is not installed."""


class ResourceError(HeadraceError, RuntimeError):
    """The cluster cannot be reached, or has less than was asked for."""


class ClosedError(HeadraceError, RuntimeError):
    """Something was used after its `close()`."""


class WorkerError(HeadraceError, RuntimeError):
    """A worker failed for good. The message names it and holds its traceback."""


class EnvFaultError(WorkerError):
    """An env hung, or its process was lost. Unlike after other WorkerErrors, a new worker may well succeed."""


class SampleTimeoutError(HeadraceError, TimeoutError):
    """No train batch was ready in time. The stream is unharmed: ask again."""
