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
from headrace.core.errors import OptionError
from headrace.core.fragment import Fragment, fresh_steps
from headrace.core.interrupts import held
from headrace.core.nest import Nest
from headrace.replay.footprint import footprint
from headrace.replay.ring import RingState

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
        self._kept_slots = self._kept_bytes = 0

    def states(self) -> list[RingState]:
        if self._tree and self._config.replay_proportion:
            return self._tree.rings()
        with held, self._queue.lock:
            mixer = self._queue.assembler.mixer
            return [mixer.admission.state()] if mixer else []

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
            self._kept_slots += sum(len(state.kept) for state in states)
            self._kept_bytes += sum(footprint(fragment) for state in states for fragment in state.kept)
            if self._tree:
                sizes = self._tree.add_to_rings(states)
                with queue.lock:
                    for name, size in sizes.items():
                        queue.ledger.set_gauge(name, "replay_bytes", size)

    def fill(
        self,
        recording: str | os.PathLike[str] | Iterable[SampleBatch],
        fill_values: Mapping[str, Nest] | None,
        keep: bool,
        unrolls_per_slot: int,
    ) -> int:
        from headrace.replay.offline.demonstrations import as_unrolls  # It needs the extra `offline`.

        if not self._config.replay_proportion:
            raise OptionError("fill_replay needs a replay_proportion above 0, or nothing of it would be replayed.")
        with held:
            example = self._prefetcher.example().unrolls
        if example.policy_id is not None or example.flat:
            raise OptionError("fill_replay needs a single-agent stream whose fragments are whole unrolls.")
        length = example.packed.layout.length
        like = SampleBatch.from_parts(codec.unpack([(example.packed, 0, 1)]), length, length)
        unrolls = as_unrolls(recording, like, fill_values)
        packer = Packer("the recording", length, compress=self._config.compress)
        slots = self._config.replay_buffer_num_slots - self._kept_slots
        room = (self._config.replay_buffer_max_bytes or math.inf) - self._kept_bytes
        fragments: list[Fragment] = []
        while group := list(islice(unrolls, unrolls_per_slot)):
            fragment = packer.pack(SampleBatch.concat_samples(group), 0)
            room -= footprint(fragment)
            if len(fragments) >= slots or room < 0:
                logger.warning("The replay buffer is full: the rest of the recording was not loaded.")
                break
            fragments.append(fragment)
        shares = [fragments[(share - self._kept_slots) % self.count :: self.count] for share in range(self.count)]
        self.load([RingState([], share) if keep else RingState(share, []) for share in shares])
        return sum(fresh_steps(fragment.selections) for fragment in fragments)
