"""An aggregator's saved state: a zip file of JSON and raw chunks. docs/state-format.md describes it."""

import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from headrace.aggregator.ledger import Ledger
from headrace.core.codec import Packed
from headrace.core.errors import OptionError, StorageError
from headrace.core.files import replacing
from headrace.core.layout import layout_from_text
from headrace.core.unroll import NEVER_STALE, Fragment, Unroll
from headrace.replay.ring import RingState

FORMAT = "headrace-aggregator-state"
FORMAT_VERSION = 1


class State(NamedTuple):
    run: int
    """How often the stream has been resumed."""
    weights_version: int
    ledger: dict[str, Any]
    rings: Sequence[RingState]

    def check_unroll_length(self, length: int) -> None:
        """Unrolls of two lengths would make every batch flat."""
        fragments = (fragment for ring in self.rings for fragment in (*ring.fragments, *ring.kept))
        if others := {u.packed.layout.length for fragment in fragments for u in fragment.unrolls} - {length}:
            raise OptionError(
                f"rollout_fragment_length is {length}, but resume_from holds replay in unrolls of {min(others)}."
            )

    def shared_among(self, count: int) -> list[RingState]:
        """The rings as they were, or their fragments dealt out anew if there were more or fewer."""
        if len(self.rings) == count:
            return list(self.rings)
        fragments = [fragment for ring in self.rings for fragment in ring.fragments]
        kept = [fragment for ring in self.rings for fragment in ring.kept]
        return [RingState(fragments[share::count], kept[share::count], None) for share in range(count)]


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


def _write_fragment(archive: zipfile.ZipFile, name: str, fragment: Fragment) -> None:
    chunks: dict[bytes, int] = {}
    layouts: dict[str, int] = {}

    def numbered(value: Any) -> Any:
        return chunks.setdefault(value, len(chunks)) if isinstance(value, bytes) else list(map(numbered, value))

    unrolls = [
        {
            "layout": layouts.setdefault(unroll.packed.layout.text, len(layouts)),
            "steps": unroll.steps,
            "flat": unroll.flat,
            "policy_id": unroll.policy_id,
            "num_finals": unroll.packed.num_finals,
            "versions": numbered(unroll.versions),
            **{key: numbered(getattr(unroll.packed, key)) for key in _CHUNKED},
        }
        for unroll in fragment.unrolls
    ]
    index = {"layouts": list(layouts), "chunk_sizes": list(map(len, chunks)), "unrolls": unrolls}
    archive.writestr(f"{name}.json", json.dumps(index))
    archive.writestr(f"{name}.bin", b"".join(chunks))


_CHUNKED = ("record", "blocks", "final_records", "final_blocks")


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


def read_manifest(path: str | os.PathLike[str]) -> dict[str, Any]:
    with _opened(path) as (_, manifest):
        return manifest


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
    chunks = [data[start:stop] for start, stop in pairwise(accumulate(index["chunk_sizes"], initial=0))]

    def resolved(value: Any) -> Any:
        return chunks[value] if isinstance(value, int) else tuple(map(resolved, value))

    def unroll(saved: dict[str, Any]) -> Unroll:
        layout = layout_from_text(index["layouts"][saved["layout"]])
        packed = Packed(layout, num_finals=saved["num_finals"], **{key: resolved(saved[key]) for key in _CHUNKED})
        versions, source = resolved(saved["versions"]), "the saved replay buffer"
        return Unroll(
            packed, saved["steps"], versions, NEVER_STALE, saved["flat"], saved["policy_id"], source, 0, (), False
        )

    return Fragment.of([unroll(saved) for saved in index["unrolls"]])
