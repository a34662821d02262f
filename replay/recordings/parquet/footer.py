"""Shows pyarrow one row group of a file at a time. Parsed whole, a footer takes over ten times its size."""

from io import BytesIO
from itertools import pairwise

from headrace.core.errors import StorageError
from headrace.replay.recordings.extras import pa, pq
from headrace.replay.recordings.parquet import fields as f
from headrace.replay.recordings.parquet import seal, thrift
from headrace.replay.recordings.parquet.stored_schema import inert_footer, inert_options


class SplitFooter:
    """A footer's bytes, and where each row group stands in them."""

    def __init__(self, footer: bytes) -> None:
        source, edges = BytesIO(footer), list[int]()
        for field, kind in thrift.field_heads(source):
            if (field, kind) != (f.ROW_GROUPS, thrift.LIST):
                thrift.load_field(source, kind)
                continue
            self._head = footer[: source.tell()]
            _, size = thrift.list_head(source)
            edges = [source.tell()]
            for _ in range(size):
                thrift.load(source)
                edges.append(source.tell())
        if not edges:
            raise StorageError("it is damaged: its footer lists no row groups")
        self._groups = [footer[start:stop] for start, stop in pairwise(edges)]
        self._tail = footer[edges[-1] :]
        self.num_groups = len(self._groups)

    def open(self, source: "pa.NativeFile", group: int | None) -> "pq.ParquetFile":
        """The file as if it had only that row group, or with None, only its schema and metadata."""
        groups = [] if group is None else [self._groups[group]]
        footer = b"".join([self._head, bytes([len(groups) << 4 | thrift.STRUCT]), *groups, self._tail])
        alone = pa.BufferReader(seal.footer_alone(inert_footer(footer)))
        metadata = pq.ParquetFile(alone, **inert_options()).metadata
        return pq.ParquetFile(
            source,
            metadata=metadata,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
            **inert_options(),
        )
