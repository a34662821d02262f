"""Decides when a replayed unroll goes among the fresh ones."""

from headrace.core.errors import OptionError
from headrace.core.unroll import Unroll
from headrace.replay.ring import ReplayBuffer


class ReplayMixer:
    """Owes `proportion` replayed steps for each fresh one.

    It carries the remainder, so any run of unrolls is within one unroll of the share p / (1 + p).
    """

    def __init__(self, buffer: ReplayBuffer, proportion: float, train_batch_size: int) -> None:
        self.buffer = buffer
        self.owed = 0.0
        self._proportion = proportion
        self._train_batch_size = train_batch_size
        self._warm = False

    def note_fresh(self, unroll: Unroll) -> None:
        # A ring that is full will never hold more, so waiting longer would mean never replaying.
        self._warm = (
            self._warm or self.buffer.full or self.buffer.steps > batch_steps(self._train_batch_size, unroll.steps)
        )
        if self._warm:
            self.owed += self._proportion * unroll.steps

    def draw(self) -> Unroll | None:
        """A replayed unroll, if one is owed."""
        if self.owed <= 1e-9:
            return None
        unroll = self.buffer.draw()
        self.owed -= unroll.steps
        return unroll.as_replay()


def batch_steps(train_batch_size: int, unroll_length: int) -> int:
    """The size of a train batch, rounded up to whole unrolls."""
    return -(-train_batch_size // unroll_length) * unroll_length


def check_ring_can_start(num_slots: int, num_envs: int, unroll_length: int, train_batch_size: int) -> None:
    slot, needed = num_envs * unroll_length, batch_steps(train_batch_size, unroll_length)
    if num_slots * slot <= needed:
        raise OptionError(
            f"replay_buffer_num_slots={num_slots} holds {num_slots * slot} steps, but replay starts only above "
            f"{needed} (train_batch_size={train_batch_size}, rounded up to whole unrolls of {unroll_length}). "
            f"Raise it to {needed // slot + 1} or more."
        )
