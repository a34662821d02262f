"""The modules of the `offline` extra, each imported on first use so that a missing one is named."""

from typing import Any

from headrace.core.checks import require


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(require(self._module, "offline"), name)
        setattr(self, name, value)
        return value


fsspec = _OnFirstUse("fsspec")
msgpack = _OnFirstUse("msgpack")
pa = _OnFirstUse("pyarrow")
pafs = _OnFirstUse("pyarrow.fs")
pq = _OnFirstUse("pyarrow.parquet")
