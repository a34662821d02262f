"""An aggregator's saved state: a zip file of JSON and raw chunks. docs/state-format.md describes it."""

import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from headrace.aggregator.ledger import Ledger, LedgerState
from headrace.core.codec import Packed, Table
from headrace.core.episodes import NO_EPISODES
from headrace.core.errors import OptionError, StorageError
from headrace.core.files import replacing
from headrace.core.fragment import NEVER_STALE, Fragment, Selection, Unrolls, narrowed
from headrace.core.layout import Record, layout_from_text
from headrace.core.nest import Array
from headrace.replay.ring import RingState

FORMAT = "headrace-aggregator-state"
FORMAT_VERSION = 1


class State(NamedTuple):
    run: int
    """How often the stream has been resumed."""
    weights_version: int
    ledger: LedgerState
    rings: Sequence[RingState]

    def check_unroll_length(self, length: int) -> None:
        """Unrolls of two lengths would make every batch flat."""
        fragments = (fragment for ring in self.rings for fragment in (*ring.fragments, *ring.kept))
        if others := {s.unrolls.packed.layout.length for fragment in fragments for s in fragment.selections} - {length}:
            raise OptionError(
                f"rollout_fragment_length is {length}, but resume_from holds replay in unrolls of {min(others)}."
            )

    def shared_among(self, count: int) -> list[RingState]:
        """The rings as they were, or their fragments dealt out anew if there were more or fewer."""
        if len(self.rings) == count:
            return list(self.rings)
        fragments = [fragment for ring in self.rings for fragment in ring.fragments]
        kept = [fragment for ring in self.rings for fragment in ring.kept]
        return [RingState(fragments[share::count], kept[share::count]) for share in range(count)]


def save_state(path: str | os.PathLike[str], state: State) -> None:
    manifest = state._asdict() | {"format": FORMAT, "format_version": FORMAT_VERSION}
    manifest["rings"] = [
        {"fragments": len(ring.fragments), "kept": len(ring.kept), "random_state": ring.random_state}
        for ring in state.rings
    ]
    try:
        with replacing(Path(path)) as partial, zipfile.ZipFile(partial, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            for number, ring in enumerate(state.rings):
                for kind, fragments in (("fragments", ring.fragments), ("kept", ring.kept)):
                    for index, fragment in enumerate(fragments):
                        _write_fragment(archive, f"{number}/{kind}/{index}", fragment)
    except OSError as error:
        raise StorageError(f"The aggregator's state could not be written to {path}: {error}") from error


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


def _write_fragment(archive: zipfile.ZipFile, name: str, fragment: Fragment) -> None:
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

    unrolls = [saved(s.unrolls, index) for s in fragment.selections for index in range(s.start, s.stop)]
    index = {"layouts": list(layouts), "chunk_sizes": list(map(len, chunks)), "unrolls": unrolls}
    archive.writestr(f"{name}.json", json.dumps(index))
    archive.writestr(f"{name}.bin", b"".join(chunks))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            if manifest["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {manifest['format_version']}, and this Headrace reads up to "
                    f"{FORMAT_VERSION}. Upgrade Headrace"
                )
            Ledger().restore(manifest["ledger"])
            yield archive, manifest
    except (OSError, zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
        raise StorageError(f"resume_from: {path} cannot be read as an aggregator's state: {error}.") from error


def run_after(path: str | os.PathLike[str]) -> int:
    """The number of the run that resumes from the file. Raises unless this release reads its manifest."""
    with _opened(path) as (_, manifest):
        return int(manifest["run"]) + 1


def load_state(path: str | os.PathLike[str]) -> State:
    with _opened(path) as (archive, manifest):
        rings = [_read_ring(archive, number, ring) for number, ring in enumerate(manifest["rings"])]
        return State(int(manifest["run"]), int(manifest["weights_version"]), manifest["ledger"], rings)


def _read_ring(archive: zipfile.ZipFile, number: int, ring: dict[str, Any]) -> RingState:
    fragments, kept = (
        [_read_fragment(archive, f"{number}/{kind}/{index}") for index in range(ring[kind])]
        for kind in ("fragments", "kept")
    )
    version, words, spare = ring["random_state"]
    return RingState(fragments, kept, (version, tuple(words), spare))


def _read_fragment(archive: zipfile.ZipFile, name: str) -> Fragment:
    index, data = json.loads(archive.read(f"{name}.json")), archive.read(f"{name}.bin")
    edges = np.cumsum([0, *index["chunk_sizes"]]).tolist()

    def joined(numbers: list[int]) -> bytes:
        return b"".join([data[edges[number] : edges[number + 1]] for number in numbers])

    def spans(record: Record, entries: list[list[list[int]]], count: int) -> Array | None:
        if not record.large or not count:
            return None
        cuts = []
        for blocks in entries:
            for (own, _), block in zip(record.large, blocks, strict=True):
                # With compress=False a stack of frames may stand as one raw chunk.
                pieces = (own.stop - own.start) // len(block)
                cuts += [np.linspace(edges[n], edges[n + 1], pieces + 1).round().astype(np.int64) for n in block]
        return np.concatenate([np.stack([cut[:-1], cut[1:]], 1) for cut in cuts]).reshape(count, record.num_chunks, 2)

    def selection(saved: list[_SavedUnroll]) -> Selection:
        layout, count = layout_from_text(index["layouts"][saved[0]["layout"]]), len(saved)
        final_offsets = np.cumsum([0, *[unroll["num_finals"] for unroll in saved]])
        step_offsets = np.cumsum([0, *[unroll["steps"] for unroll in saved]])
        step_spans = spans(layout.steps, [unroll["blocks"] for unroll in saved], count)
        final_spans = spans(layout.finals, [b for unroll in saved for b in unroll["final_blocks"]], final_offsets[-1])
        steps = Table(joined([unroll["record"] for unroll in saved]), step_spans)
        finals = Table(joined([unroll["final_records"] for unroll in saved]), final_spans)
        versions = np.frombuffer(joined([unroll["versions"] for unroll in saved]), "<i8").reshape(count, layout.length)
        packed, versions = Packed(layout, steps, finals, final_offsets, data), narrowed(versions)
        unrolls = Unrolls(
            packed, step_offsets, versions, NEVER_STALE, NO_EPISODES, saved[0]["policy_id"], saved[0]["flat"]
        )
        return Selection(unrolls, 0, count, int(step_offsets[-1]), "the saved replay buffer", 0)

    alike = groupby(index["unrolls"], lambda unroll: (unroll["layout"], unroll["policy_id"], unroll["flat"]))
    return Fragment.copied_from([selection(list(group)) for _, group in alike])
