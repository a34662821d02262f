"""Cuts a recording into fragments like the stream's own, for its replay ring."""

import logging
import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.packing import Packer
from headrace.core.batch.columns import COLUMNS, GROUP
from headrace.core.batch.episodes import NO_EPISODES
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import flag, fraction
from headrace.core.codec import codec
from headrace.core.codec.items import Items
from headrace.core.conversion import StepConverter
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.replay.ring import RingState, footprint

logger = logging.getLogger("headrace")


class Demonstrations(NamedTuple):
    """The arguments of `fill_replay`."""

    recording: str | os.PathLike[str] | Iterable[SampleBatch]
    fill_values: Mapping[str, Nest] | None
    keep: bool
    share: float | None
    converter: StepConverter

    def check(self, config: AggregatorConfig) -> None:
        flag("keep", self.keep)
        if not config.replay_proportion:
            raise OptionError("fill_replay needs a replay_proportion above 0, or nothing of it would be replayed.")
        if self.share is not None:
            if not self.keep:
                raise OptionError("share needs keep=True, since fresh fragments would push the demonstrations out.")
            fraction("share", self.share)

    def to_load(self, example: Items, unrolls_per_slot: int, config: AggregatorConfig, ring: RingState) -> RingState:
        """As many fragments as fit beside those that the ring has pinned already. `example` is a fresh fragment."""
        share = ring.share if self.share is None else float(self.share)
        # Below a share of 1, the ring needs room for a fresh fragment to draw the rest from.
        spare = int(self.keep and share is not None and share < 1)
        slots = config.replay_buffer_num_slots - len(ring.kept) - spare
        room = (config.replay_buffer_max_bytes or math.inf) - sum(map(footprint, ring.kept))
        fragments: list[Items] = []
        for fragment in self._fragments(example, unrolls_per_slot, config, ring):
            size = footprint(fragment)
            room -= size
            if len(fragments) >= slots or room < spare * size:
                logger.warning("The replay buffer is full: the rest of the recording was not loaded.")
                break
            fragments.append(fragment)
        if not self.keep:
            return RingState(fragments)
        if share and not (ring.kept or fragments):
            raise OptionError(
                f"share={share} needs demonstrations, but none was loaded: the recording is empty or shorter than an "
                "unroll, or the replay buffer has no room for them beside a fresh fragment."
            )
        return RingState(kept=fragments, share=share)

    def _fragments(
        self, example: Items, unrolls_per_slot: int, config: AggregatorConfig, ring: RingState
    ) -> Iterator[Items]:
        # Imported late, since it needs the extra `offline`.
        from headrace.replay.recordings.demonstrations import as_groups, as_unrolls

        policy = example.policies[0]
        if policy.policy_id is not None:
            raise OptionError("fill_replay needs a single-agent stream.")
        packed = policy.packed
        length = packed.unroll_length
        rows = packed.offsets[1]
        like = SampleBatch.from_parts(codec.unpack([(packed, 0, 1)]), rows, length, np.array([0, rows]))
        if length:
            items = as_unrolls(self.recording, like, self.fill_values, self.converter)
        else:
            items = as_groups(self.recording, like, self.fill_values, self.converter, _ids_in(ring))
        length = length or config.rollout_fragment_length
        packer = Packer("the recording", length, config.compress)
        for slot in _in_slots(items, unrolls_per_slot * length, config.max_train_batch_size):
            fragment = packer.pack(SampleBatch.concat_samples(slot), 0, NO_EPISODES)
            stored = fragment and fragment.for_replay()
            assert stored
            yield stored


def _in_slots(items: Iterable[SampleBatch], slot_steps: int, ceiling: int | None) -> Iterator[list[SampleBatch]]:
    """For each of the ring's slots, the fewest items that hold so many steps."""
    slot: list[SampleBatch] = []
    steps = 0
    for item in items:
        if ceiling is not None and item.count > ceiling:
            raise OptionError(
                f"The recording has an episode or a group of {item.count} steps, which must stay together, but "
                f"max_train_batch_size is {ceiling}. Raise it, or leave those steps out. Nothing was loaded."
            )
        slot.append(item)
        steps += item.count
        if steps >= slot_steps:
            yield slot
            slot = []
            steps = 0
    if slot:
        yield slot


def _ids_in(ring: RingState) -> dict[str, set[Hashable]]:
    """The values of `eps_id` and `group` that are in use. New episodes must not reuse them."""
    ids: dict[str, set[Hashable]] = {"eps_id": set(), GROUP: set()}
    for fragment in (*ring.kept, *ring.fragments):
        columns = codec.unpack([fragment.policies[0].packed.whole], only=list(ids))[COLUMNS]
        for name in ids.keys() & columns.keys():
            ids[name].update(np.unique(columns[name]).tolist())
    return ids
