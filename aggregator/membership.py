"""Keeps an aggregator in step with its fleet."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from headrace.aggregator.batch_queue import BatchQueue
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.prefetcher import Prefetcher
from headrace.core.errors import OptionError
from headrace.core.interfaces import Actor, FleetListener
from headrace.core.interrupts import held

if TYPE_CHECKING:
    from headrace.aggregator.sources.actors import ActorSource


class Membership:
    """The fleet's listener. It does not refer to the stream, which the fleet must not keep alive."""

    def __init__(
        self, prefetcher: Prefetcher, queue: BatchQueue, actors: "ActorSource | None", config: AggregatorConfig
    ) -> None:
        self._prefetcher, self._queue, self._actors, self._config = prefetcher, queue, actors, config

    def listener(self) -> FleetListener:
        takeover = partial(self._prefetcher.close, "This aggregator is closed: a newer one took over its WorkerSet.")
        limits = self._config.max_worker_restarts, self._config.sample_timeout_s
        return FleetListener(self.change, takeover, *limits, self._before_call, self._on_lost, self._on_retire)

    def change(self, added: Sequence[Actor], removed: Sequence[Actor] | None) -> None:
        """With `removed=None`, all but `added` leave, and a stream that has failed goes on."""
        if (actors := self._actors) is None:
            raise OptionError("A stream with num_workers=0 cannot take on remote workers.")

        def change() -> None:
            self._queue.absorb(actors.change(added, removed))
            if removed is None:
                self._prefetcher.clear_error()

        with held:
            self._prefetcher.call(change)

    def _before_call(self) -> None:
        if self._actors and self._config.deterministic and not self._queue.closed:
            with held:
                self._prefetcher.call(self._actors.wait_for_answers)

    def _on_retire(self, policy_id: str, serial: int) -> None:
        queue = self._queue
        queue.retire(policy_id, serial)
        if self._actors and self._actors.tree and not queue.closed:
            queue.note_ring_sizes(self._actors.tree.retire(policy_id, serial))

    def _on_lost(self, member: Actor, why: str) -> bool:
        if self._actors is None or self._config.deterministic or self._queue.closed or self._prefetcher.error:
            return False
        self._actors.found_dead[member] = why
        return True
