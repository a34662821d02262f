"""Decides when a replayed item goes among the fresh ones."""

from headrace.core.codec.items import Items
from headrace.core.errors import OptionError
from headrace.replay.ring import ReplayRing

_ROUNDING = 1e-9


class ReplayMixer:
    """Owes `proportion` replayed steps for each fresh one.

    It carries the remainder, so any run of items is within one item of the share p / (1 + p).
    """

    def __init__(self, ring: ReplayRing, proportion: float, train_batch_size: int) -> None:
        self.ring = ring
        self.proportion = proportion
        self.owed = 0.0
        self._train_batch_size = train_batch_size
        self._warm = False
        self._drawn: Items | None = None

    def fresh_steps_until_owed(self) -> int:
        """How many fresh steps may pass before `item_owed` must be asked again."""
        return int((_ROUNDING - self.owed) / self.proportion) + 1 if self._warm else 1

    def note_fresh(self, steps: int) -> None:
        # A ring that is full will never hold more, so waiting longer would mean never replaying.
        self._warm = self._warm or self.ring.full or self.ring.steps > batch_steps(self._train_batch_size, steps)
        if self._warm:
            self.owed += self.proportion * steps

    def item_owed(self) -> Items | None:
        """The item to replay next, if one is owed.

        It stays the same until `note_replayed`. Drawing anew when it does not fit a batch would favour short items.
        """
        if self._drawn is None and self.owed > _ROUNDING:
            self._drawn = self.ring.draw()
            if self._drawn is None:
                self.owed = 0.0  # Otherwise the whole debt would be paid from the first fragment that comes.
        return self._drawn

    def note_replayed(self, steps: int) -> None:
        self.owed -= steps
        self._drawn = None

    def rewind(self, owed: float) -> None:
        """Goes back to an earlier debt. The item that was drawn may no longer be in the ring."""
        self.owed = owed
        self._drawn = None

    def pause(self) -> None:
        """If the ring has become too small, replay waits as it does at the start."""
        self._warm = False


def batch_steps(train_batch_size: int, unroll_length: int) -> int:
    """The size of a train batch, rounded up to whole unrolls."""
    return -(-train_batch_size // unroll_length) * unroll_length


def check_ring_can_start(num_slots: int, num_envs: int, unroll_length: int, train_batch_size: int) -> None:
    slot = num_envs * unroll_length
    needed = batch_steps(train_batch_size, unroll_length)
    if num_slots * slot <= needed:
        raise OptionError(
            f"replay_buffer_num_slots={num_slots} holds {num_slots * slot} steps, but replay starts only above "
            f"{needed} (train_batch_size={train_batch_size}, rounded up to whole unrolls of {unroll_length}). "
            f"Raise it to {needed // slot + 1} or more."
        )
