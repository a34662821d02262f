"""Cuts a recording into fragments like the stream's own, for its replay ring."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.packing import Packer
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.checks import flag, fraction
from headrace.core.conversion import StepConverter
from headrace.core.errors import OptionError
from headrace.core.items import Items
from headrace.core.nest import Nest
from headrace.replay.footprint import footprint
from headrace.replay.ring import RingState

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
        """As many fragments as fit beside those that the ring keeps already. `example` is a fresh one."""
        share = ring.share if self.share is None else float(self.share)
        # Below a share of 1, the ring needs room for a fresh fragment to draw the rest from.
        spare = int(self.keep and share is not None and share < 1)
        slots = config.replay_buffer_num_slots - len(ring.kept) - spare
        room = (config.replay_buffer_max_bytes or math.inf) - sum(map(footprint, ring.kept))
        fragments: list[Items] = []
        for fragment in self._fragments(example, unrolls_per_slot, config.compress):
            room -= (size := footprint(fragment))
            if len(fragments) >= slots or room < spare * size:
                logger.warning("The replay buffer is full: the rest of the recording was not loaded.")
                break
            fragments.append(fragment)
        if not self.keep:
            return RingState(fragments)
        if share and not (ring.kept or fragments):
            raise OptionError(
                f"share={share} needs demonstrations, but none was loaded: the recording has fewer steps than one "
                "unroll, or the replay buffer has no room for them beside a fresh fragment."
            )
        return RingState(kept=fragments, share=share)

    def _fragments(self, example: Items, unrolls_per_slot: int, compress: bool) -> Iterator[Items]:
        from headrace.replay.offline.demonstrations import as_unrolls  # It needs the extra `offline`.

        policy = example.policies[0]
        length = policy.packed.unroll_length
        if policy.policy_id is not None or length is None:
            raise OptionError("fill_replay needs a single-agent stream whose fragments are whole unrolls.")
        like = SampleBatch.from_parts(codec.unpack([(policy.packed, 0, 1)]), length, length)
        unrolls = as_unrolls(self.recording, like, self.fill_values, self.converter)
        packer = Packer("the recording", length, compress)
        while group := list(islice(unrolls, unrolls_per_slot)):
            fragment = packer.pack(SampleBatch.concat_samples(group), 0)
            stored = fragment and fragment.for_replay()
            assert stored
            yield stored
