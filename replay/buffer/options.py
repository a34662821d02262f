"""A replay buffer's options."""

from typing import NamedTuple, Self

from headrace.core.checks import real_number, whole_number
from headrace.core.errors import OptionError
from headrace.core.limits import BYTES, STEPS
from headrace.replay.buffer.draws import Draw, NStepDraw, SequenceDraw
from headrace.replay.buffer.step_store import StoreLimits

# As with those in core/limits.py, each is far above real use, and turns a slip into an error.
MAX_CAPACITY = 10_000_000_000
"""Unless `max_bytes` is the real limit."""
MAX_WINDOW = 100_000
"""For each of `n_step`, `sequence_length` and `burn_in`."""


class BufferOptions(NamedTuple):
    capacity: int
    n_step: int
    gamma: float
    alpha: float
    sequence_length: int | None
    burn_in: int
    max_bytes: int | None

    def checked(self) -> Self:
        """The options as plain Python numbers. Raises if they could never give a draw."""
        length = self.sequence_length
        max_bytes = self.max_bytes
        options = self._replace(
            capacity=whole_number("capacity", self.capacity),
            n_step=whole_number("n_step", self.n_step),
            gamma=real_number("gamma", self.gamma, allow_zero=True),
            alpha=real_number("alpha", self.alpha, allow_zero=True),
            sequence_length=None if length is None else whole_number("sequence_length", length),
            burn_in=whole_number("burn_in", self.burn_in, minimum=0),
            max_bytes=None if max_bytes is None else whole_number("max_bytes", max_bytes),
        )
        if self.gamma > 1:
            raise OptionError(f"gamma must be at most 1, not {self.gamma}.")
        if self.burn_in and length is None:
            raise OptionError(f"burn_in={self.burn_in} needs a sequence_length: single steps have no burn-in.")
        if self.n_step > 1 and length is not None:
            raise OptionError(
                f"n_step={self.n_step} cannot go with sequence_length: a sequence holds each step's own reward, from "
                "which the learner makes its returns."
            )
        window = options.draw.window
        if window > self.capacity:
            name = "n_step" if length is None else "burn_in + sequence_length"
            raise OptionError(f"capacity={self.capacity} cannot hold the {window} steps of one draw ({name}).")
        return options

    def check_sizes(self) -> None:
        """Raises if a size is absurd. Loading skips this check, so that every saved buffer opens."""
        if self.max_bytes is None and self.capacity > MAX_CAPACITY:
            raise OptionError(
                f"capacity must be at most {MAX_CAPACITY:,}, not {self.capacity:,}. To bound the buffer by its memory "
                "instead, give max_bytes too."
            )
        sizes = {"n_step": self.n_step, "sequence_length": self.sequence_length or 0, "burn_in": self.burn_in}
        for name, size in sizes.items():
            whole_number(name, size, minimum=0, maximum=MAX_WINDOW)

    def check_draw(self, size: int, step_bytes: int) -> None:
        """Raises if that many draws are absurdly large, given what one step takes in a batch."""
        num_steps = size * self.draw.window
        if num_steps > STEPS:
            raise OptionError(
                f"size={size:,} would read {num_steps:,} steps, but the limit is {STEPS:,}. Draw fewer at a time."
            )
        num_bytes = step_bytes * (num_steps if self.sequence_length else size)
        if num_bytes > BYTES:
            raise OptionError(
                f"size={size:,} would take {num_bytes / 2**30:,.0f} GiB, but the limit is {BYTES // 2**30} GiB. "
                "Draw fewer at a time."
            )

    @property
    def limits(self) -> StoreLimits:
        return StoreLimits(self.capacity, self.max_bytes)

    @property
    def draw(self) -> Draw:
        if self.sequence_length is None:
            return NStepDraw(self.n_step, self.gamma)
        return SequenceDraw(self.burn_in, self.sequence_length, self.gamma)
