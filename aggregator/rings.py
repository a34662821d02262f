"""An aggregator's replay rings, as they are saved, restored and filled with demonstrations."""

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from headrace.aggregator.batch_queue import BatchQueue
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.prefetcher import Prefetcher
from headrace.aggregator.serving.packing import Packer
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.checks import fraction
from headrace.core.conversion import StepConverter
from headrace.core.errors import OptionError
from headrace.core.fragment import Fragment, fresh_steps
from headrace.core.interrupts import held
from headrace.core.nest import Nest
from headrace.replay.footprint import footprint
from headrace.replay.ring import RingState, deal

if TYPE_CHECKING:
    from headrace.aggregator.sources.tree import Tree

logger = logging.getLogger("headrace")


class Rings:
    """The one ring in this process, or those of the tree's actors."""

    def __init__(
        self, prefetcher: Prefetcher, queue: BatchQueue, config: AggregatorConfig, tree: "Tree | None"
    ) -> None:
        self._prefetcher, self._queue, self._config, self._tree = prefetcher, queue, config, tree
        self.count = len(tree.branches) if tree else 1

    def states(self) -> list[RingState]:
        if self._tree and self._config.replay_proportion:
            return self._tree.rings()
        with held, self._queue.lock:
            mixer = self._queue.assembler.mixer
            return [mixer.admission.state()] if mixer else []

    def _pinned(self) -> list[RingState]:
        """Each ring's demonstrations and their share, without a call to any actor."""
        return [branch.pinned() for branch in self._tree.branches.values()] if self._tree else self.states()

    def load(self, states: Sequence[RingState]) -> None:
        queue = self._queue
        with held:
            with queue.lock:
                for state in states:
                    for fragment in (*state.kept, *state.fragments):
                        queue.assembler.check(fragment, stored=True)
                if mixer := queue.assembler.mixer:
                    queue.unplan()
                    mixer.ring.load(states[0])
            if self._tree:
                queue.note_ring_sizes(self._tree.add_to_rings(states))

    def fill(
        self,
        recording: str | os.PathLike[str] | Iterable[SampleBatch],
        fill_values: Mapping[str, Nest] | None,
        keep: bool,
        share: float | None,
        unrolls_per_slot: int,
        converter: StepConverter,
    ) -> int:
        from headrace.replay.offline.demonstrations import as_unrolls  # It needs the extra `offline`.

        if not self._config.replay_proportion:
            raise OptionError("fill_replay needs a replay_proportion above 0, or nothing of it would be replayed.")
        if share is not None and not keep:
            raise OptionError("share needs keep=True, since fresh fragments would push the demonstrations out.")
        share = None if share is None else fraction("share", share)
        with held:
            example = self._prefetcher.example().unrolls
        if example.policy_id is not None or example.flat:
            raise OptionError("fill_replay needs a single-agent stream whose fragments are whole unrolls.")
        length = example.packed.layout.length
        like = SampleBatch.from_parts(codec.unpack([(example.packed, 0, 1)]), length, length)
        unrolls = as_unrolls(recording, like, fill_values, converter)
        packer = Packer("the recording", length, compress=self._config.compress)
        pinned = self._pinned()
        kept = [fragment for ring in pinned for fragment in ring.kept]
        share = pinned[0].share if share is None else share
        # Below a share of 1, each ring needs room for a fresh fragment to draw the rest from.
        spare = self.count if keep and share is not None and share < 1 else 0
        slots = self._config.replay_buffer_num_slots - len(kept) - spare
        room = (self._config.replay_buffer_max_bytes or math.inf) - sum(map(footprint, kept))
        fragments: list[Fragment] = []
        while group := list(islice(unrolls, unrolls_per_slot)):
            fragment = packer.pack(SampleBatch.concat_samples(group), 0)
            room -= (size := footprint(fragment))
            if len(fragments) >= slots or room < spare * size:
                logger.warning("The replay buffer is full: the rest of the recording was not loaded.")
                break
            fragments.append(fragment)
        hands = deal(fragments, self.count, len(kept))
        if keep and share:
            if not (kept or fragments):
                raise OptionError(
                    f"share={share} needs demonstrations, but none was loaded: the recording has fewer steps than one "
                    f"unroll of {length}, or the replay buffer has no room for them beside a fresh fragment."
                )
            repeats = deal([*kept, *fragments], self.count, to_each=True)
            hands = [
                hand if hand or ring.kept else more for hand, ring, more in zip(hands, pinned, repeats, strict=True)
            ]
        self.load([RingState([], hand, share=share) if keep else RingState(hand, []) for hand in hands])
        return sum(fresh_steps(fragment.selections) for fragment in fragments)
