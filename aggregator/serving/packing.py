"""Cuts whatever a worker's `sample()` returns into packed unrolls."""

import inspect
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from headrace.aggregator.serving import episode_tally as episodes
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.errors import BatchError
from headrace.core.interfaces import Notes
from headrace.core.layout import COLUMNS
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.nest import Array
from headrace.core.unroll import NEVER_STALE, Fragment, Unroll

_STAMPS = ("weights_version", "replayed")


def as_batch(sampled: Any) -> SampleBatch | MultiAgentBatch:
    """Accepts Headrace's batches, plain mappings, and RLlib's batches of one policy."""
    if type(sampled) is dict:
        return SampleBatch(sampled)
    if isinstance(sampled, SampleBatch | MultiAgentBatch):
        return sampled
    if inspect.getattr_static(sampled, "decompress_if_needed", None):
        sampled.decompress_if_needed()
        by_policy = getattr(sampled, "policy_batches", {None: sampled})
        if len(by_policy) != 1:
            raise BatchError(f"An RLlib batch must hold one policy's steps, not those of {list(by_policy)}.")
        (only,) = by_policy.values()
        # `infos` holds arbitrary Python objects, which no train batch can carry.
        sampled = {name: only[name] for name in only if name != "infos"}
    if not isinstance(sampled, Mapping):
        raise BatchError(f"sample() must return a SampleBatch or a mapping of arrays, not {type(sampled).__name__}.")
    return SampleBatch(sampled)


def _stamps(versions: Array) -> tuple[list[bytes], list[int]]:
    """Each unroll's versions as bytes, and its oldest. Equal ones are one object, which is then sent once."""
    rows = np.ascontiguousarray(versions, "<i8").view(f"V{8 * versions.shape[1]}").ravel().tolist()
    return list(map({}.setdefault, rows, rows)), versions.min(axis=1).tolist()


class Cutter:
    """Packs one worker's fragments, in order. `stamped` says that its `weights_version` column can be trusted."""

    def __init__(self, source: str, fragment_length: int, *, compress: bool = True, stamped: bool = False) -> None:
        self._source = source
        self._fragment_length = fragment_length
        self._compress = compress
        self._stamped = stamped
        self._tally = episodes.EpisodeTally()
        self._count = 0

    def cut(self, sampled: Any, version: int, notes: Notes | None = None) -> Fragment:
        batch = as_batch(sampled)
        self._count += 1
        if isinstance(batch, SampleBatch):
            return Fragment.of(self._unrolls(batch, version, None, False))
        notes = notes or Notes()
        unrolls = [u for key, part in batch.items() for u in self._unrolls(part, version, key, key in notes.frozen)]
        if unrolls:
            unrolls[-1] = unrolls[-1]._replace(episodes=notes.episodes)
        return Fragment.of(unrolls)

    def _unrolls(self, batch: SampleBatch, version: int, policy_id: str | None, frozen: bool) -> list[Unroll]:
        if not batch.count:
            return []
        flat = batch.unroll_length is None and batch.count % self._fragment_length != 0
        length = batch.count if flat else batch.unroll_length or self._fragment_length
        count = batch.count // length
        stamps, oldest = [version.to_bytes(8, "little") * length] * count, [version] * count
        if self._stamped:
            stamps, oldest = _stamps(batch["weights_version"].reshape(count, length))
        if any(name in batch for name in _STAMPS):
            columns = {name: value for name, value in batch.items() if name not in _STAMPS}
            batch = SampleBatch._from_parts(batch._parts | {COLUMNS: columns}, batch.count, batch.unroll_length)
        packed = batch._pack(length, self._compress)
        steps, ended = [length] * count, {}
        if policy_id is None:
            columns = codec.unpack(packed, only=episodes.COLUMNS)[COLUMNS] if batch._packed else batch._parts[COLUMNS]
            ended = self._tally.add(columns, length, one_env=batch.unroll_length is None)
        elif "valid" in batch:
            steps = np.count_nonzero(batch["valid"].reshape(count, length), axis=1).tolist()
        unrolls = codec.from_fields(
            Unroll,
            packed,
            steps,
            stamps,
            repeat(NEVER_STALE) if frozen else oldest,
            *map(repeat, (flat, policy_id, self._source, self._count)),
            map(ended.get, range(count), repeat(())),
            repeat(False),
        )
        return unrolls if all(steps) else [unroll for unroll in unrolls if unroll.steps]
