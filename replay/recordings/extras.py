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
    fsspec, msgpack = _OnFirstUse("fsspec"), _OnFirstUse("msgpack")
    pa, pafs, pq = _OnFirstUse("pyarrow"), _OnFirstUse("pyarrow.fs"), _OnFirstUse("pyarrow.parquet")
