"""Which columns of a file are left out for holding nothing but null."""

from headrace.core.errors import StorageError
from headrace.replay.offline.rows import NULL_ADVICE, NULLABLE

NEVER_NULL = frozenset(("obs", "actions", "rewards"))


class NullColumns:
    """Sees one file a batch at a time, so that where a batch happens to end does not decide what null means."""

    def __init__(self) -> None:
        self._is_null: dict[str, bool] = {}

    def leaves_out(self, name: str, is_null: bool) -> bool:
        """`is_null` says that this batch has no value in the column. It raises if another batch had."""
        if name not in NULLABLE and self._is_null.setdefault(name, is_null) != is_null:
            raise StorageError(f"column {name!r} holds null. {NULL_ADVICE}")
        return is_null and name not in NEVER_NULL
