"""A fragment as it stands in a state file: an index in JSON, and chunks laid end to end."""

from collections.abc import Mapping
from itertools import accumulate, groupby, pairwise
from typing import Any, NotRequired, TypedDict

import numpy as np

from headrace.core import codec
from headrace.core.chunks import BEST_RATIO, decode_into
from headrace.core.codec import Packed, Table
from headrace.core.columns import COLUMNS, END_FLAGS, episode_ends
from headrace.core.episodes import NO_EPISODES
from headrace.core.fragment import NEVER_STALE, Fragment, Selection, Unrolls, as_team, by_team, narrowed
from headrace.core.layout import Record, layout_from_text
from headrace.core.nest import Array


class _SavedUnroll(TypedDict):
    """Its bytes are given as the numbers of chunks."""

    layout: int
    steps: int
    flat: bool
    policy_id: str | None
    num_finals: int
    versions: int
    record: int
    blocks: list[list[int]]
    final_records: int
    final_blocks: list[list[list[int]]]
    team: NotRequired[int]


def to_chunks(fragment: Fragment) -> tuple[dict[str, object], bytes]:
    """The index, and the chunks."""
    chunks: dict[bytes, int] = {}
    layouts: dict[str, int] = {}

    def number(chunk: bytes) -> int:
        return chunks.setdefault(chunk, len(chunks))

    def saved(unrolls: Unrolls, index: int) -> _SavedUnroll:
        layout, steps, finals, final_offsets, payload = unrolls.packed
        first, last = final_offsets[index : index + 2].tolist()

        def records(record: Record, table: Table, start: int, stop: int) -> int:
            return number(table.records[start * record.dtype.itemsize : stop * record.dtype.itemsize])

        def blocks(record: Record, table: Table, entry: int) -> list[list[int]]:
            spans = [] if table.spans is None else table.spans[entry].tolist()
            return [[number(payload[start:stop]) for start, stop in spans[own]] for own, _ in record.large]

        return _SavedUnroll(
            layout=layouts.setdefault(layout.text, len(layouts)),
            steps=int(unrolls.step_offsets[index + 1] - unrolls.step_offsets[index]),
            flat=unrolls.flat,
            policy_id=unrolls.policy_id,
            num_finals=last - first,
            versions=number(unrolls.versions[index].astype("<i8").tobytes()),
            record=records(layout.steps, steps, index, index + 1),
            blocks=blocks(layout.steps, steps, index),
            final_records=records(layout.finals, finals, first, last),
            final_blocks=[blocks(layout.finals, finals, entry) for entry in range(first, last) if layout.finals.large],
        )

    unrolls = []
    for team, together in enumerate(by_team(fragment.selections)):
        for selection in together:
            for index in range(selection.start, selection.stop):
                unrolls.append(unroll := saved(selection.unrolls, index))
                if selection.team_left:
                    unroll["team"] = team
    return {"layouts": list(layouts), "chunk_sizes": list(map(len, chunks)), "unrolls": unrolls}, b"".join(chunks)


def whole(value: object, what: str, least: int = 0, most: int = NEVER_STALE) -> int:
    """A whole number from a state file. Raises ValueError unless it is one, within the bounds."""
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{what} is {value!r:.40}, not a whole number from {least} to {most}")
    return value


def from_chunks(index: Mapping[str, Any], data: bytes) -> Fragment:
    """The inverse of `to_chunks`. It raises, with any kind of error, unless each unroll can be decoded."""
    chunks = _Chunks(index["chunk_sizes"], data)
    selections: list[Selection] = []
    teams: list[int] = []
    for team, unrolls in groupby(index["unrolls"], lambda unroll: unroll.get("team")):
        alike = groupby(unrolls, lambda unroll: (unroll["layout"], unroll["policy_id"], unroll["flat"]))
        own = [_selection(index["layouts"][whole(key[0], "a layout")], list(group), chunks) for key, group in alike]
        selections += own if team is None else as_team(own)
        teams += [] if team is None else [whole(team, "an unroll's team")]
    if len(set(teams)) < len(teams):
        raise ValueError("the unrolls of a team do not stand together")
    if not selections:
        raise ValueError("a fragment has no unrolls")
    return Fragment.copied_from(selections)


class _Chunks:
    def __init__(self, sizes: list[int], data: bytes) -> None:
        self.data = data
        self._edges = list(accumulate((whole(size, "a chunk's size") for size in sizes), initial=0))
        self._decoded: set[tuple[int, int]] = set()
        if self._edges[-1] != len(data):
            raise ValueError(f"a fragment's chunks take {len(data)} bytes, not {self._edges[-1]}")

    def _span(self, number: int) -> tuple[int, int]:
        return self._edges[whole(number, "a chunk", 0, len(self._edges) - 2)], self._edges[number + 1]

    def exactly(self, number: int, size: int) -> bytes:
        start, stop = self._span(number)
        if stop - start != size:
            raise ValueError(f"a chunk has {stop - start} bytes, not {size}")
        return self.data[start:stop]

    def spans(self, record: Record, entries: list[list[list[int]]]) -> Array | None:
        if not record.large or not entries:
            return None
        spans = [
            span
            for blocks in entries
            for (own, leaf), block in zip(record.large, blocks, strict=True)
            for span in self._block(block, own.stop - own.start, leaf.chunk_bytes)
        ]
        return np.array(spans, np.int64).reshape(len(entries), record.num_chunks, 2)

    def _block(self, numbers: list[int], count: int, size: int) -> list[tuple[int, int]]:
        """The spans of `count` chunks, each of which decodes to `size` bytes."""
        spans = list(map(self._span, numbers))
        if len(spans) == 1 and spans[0][1] - spans[0][0] == count * size:
            # With compress=False a stack of frames may stand as one raw chunk.
            return list(pairwise(range(spans[0][0], spans[0][1] + 1, size)))
        if len(spans) != count or not all(stop - start <= size <= BEST_RATIO * (stop - start) for start, stop in spans):
            raise ValueError(f"a block's chunks cannot hold {count * size} bytes")
        for number, span in zip(numbers, spans, strict=True):
            if (number, size) not in self._decoded:
                decode_into(self.data, np.array([span]), np.empty(size, np.uint8))
                self._decoded.add((number, size))
        return spans


def _selection(text: str, saved: list[_SavedUnroll], chunks: _Chunks) -> Selection:
    layout, policy_id, flat = layout_from_text(text), saved[0]["policy_id"], saved[0]["flat"]
    if not isinstance(policy_id, str | None) or not isinstance(flat, bool):
        raise ValueError(f"an unroll has the policy_id {policy_id!r:.40}, and flat is {flat!r:.40}")
    stamps = b"".join([chunks.exactly(unroll["versions"], 8 * layout.length) for unroll in saved])
    versions = np.frombuffer(stamps, "<i8").reshape(len(saved), layout.length)
    whole(int(versions.min()), "a weights version")
    step_offsets = np.cumsum([0, *[whole(unroll["steps"], "an unroll's steps", 1, layout.length) for unroll in saved]])
    num_finals = [whole(unroll["num_finals"], "num_finals", 0, layout.length) for unroll in saved]
    if layout.finals.large and [len(unroll["final_blocks"]) for unroll in saved] != num_finals:
        raise ValueError("an unroll lacks a final observation")
    size, final_size = layout.steps.dtype.itemsize, layout.finals.dtype.itemsize
    steps = Table(
        b"".join([chunks.exactly(unroll["record"], size) for unroll in saved]),
        chunks.spans(layout.steps, [unroll["blocks"] for unroll in saved]),
    )
    finals = Table(
        b"".join([chunks.exactly(unroll["final_records"], unroll["num_finals"] * final_size) for unroll in saved]),
        chunks.spans(layout.finals, [blocks for unroll in saved for blocks in unroll["final_blocks"]]),
    )
    packed = Packed(layout, steps, finals, np.cumsum([0, *num_finals]), chunks.data)
    if layout.finals.raw_bytes:
        ends = episode_ends(codec.unpack([packed.whole], only=END_FLAGS)[COLUMNS], versions.size)
        if np.count_nonzero(ends.reshape(len(saved), -1), axis=1).tolist() != num_finals:
            raise ValueError("an unroll's final observations are not as many as its episodes' ends")
    unrolls = Unrolls(packed, step_offsets, narrowed(versions), NEVER_STALE, NO_EPISODES, policy_id, flat)
    return Selection(unrolls, 0, len(saved), int(step_offsets[-1]), "the saved replay buffer", 0)
