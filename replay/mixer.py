"""Decides when a replayed unroll goes among the fresh ones."""

from collections.abc import Sequence

from headrace.core.errors import OptionError
from headrace.core.fragment import Selection
from headrace.replay.admission import Admission
from headrace.replay.ring import ReplayRing

_ROUNDING = 1e-9


class ReplayMixer:
    """Owes `proportion` replayed steps for each fresh one.

    It carries the remainder, so any run of unrolls is within one unroll, or one team, of the share p / (1 + p).
    """

    def __init__(self, ring: ReplayRing, proportion: float, train_batch_size: int, may_drop: bool) -> None:
        self.ring = ring
        self.admission = Admission(ring, may_drop)
        self.owed = 0.0
        self.proportion = proportion
        self._train_batch_size = train_batch_size
        self._warm = False

    def fresh_steps_until_owed(self) -> int:
        """How many may pass before it must be asked again."""
        return int((_ROUNDING - self.owed) / self.proportion) + 1 if self._warm else 1

    def note_fresh(self, steps: int) -> None:
        # A ring that is full will never hold more, so waiting longer would mean never replaying.
        self._warm = self._warm or self.ring.full or self.ring.steps > batch_steps(self._train_batch_size, steps)
        if self._warm:
            self.owed += self.proportion * steps

    def draw(self) -> Sequence[Selection]:
        """A replayed unroll or team, if one is owed."""
        if self.owed <= _ROUNDING:
            return ()
        if not (drawn := self.ring.draw()):
            self.owed = 0.0  # Or all of the debt would be paid from the first fragment that comes.
        for selection in drawn:
            self.owed -= selection.steps
        return drawn

    def retire(self, policy_id: str, serial: int) -> None:
        """If that leaves the ring too small, replay pauses as it does at the start."""
        self.admission.retire(policy_id, serial)
        self._warm = False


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
