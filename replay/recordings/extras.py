"""The modules of the `offline` extra, each imported on first use so that a missing one is named."""

from typing import TYPE_CHECKING

from headrace.core.checks import require

__all__ = ["fsspec", "msgpack", "pa", "pafs", "pq"]


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(require(self._module, "offline"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import fsspec
    import msgpack
    import pyarrow as pa
    import pyarrow.fs as pafs
    import pyarrow.parquet as pq
else:
    fsspec = _OnFirstUse("fsspec")
    msgpack = _OnFirstUse("msgpack")
    pa = _OnFirstUse("pyarrow")
    pafs = _OnFirstUse("pyarrow.fs")
    pq = _OnFirstUse("pyarrow.parquet")
