"""ReplayBuffer: replay for a learner that draws for itself."""

import math
import os
import threading
from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import checks_keywords, flag, real_number, whole_number
from headrace.core.errors import BatchError, OptionError, OptionTypeError
from headrace.core.nest import Array, Nest
from headrace.core.process.interrupts import deferred_signals
from headrace.replay.buffer.buffer_file import SavedBuffer, read_buffer, write_buffer
from headrace.replay.buffer.contents import Contents
from headrace.replay.buffer.new_steps import OPTIONAL, NewSteps, as_batch, new_steps
from headrace.replay.buffer.options import BufferOptions
from headrace.replay.buffer.packing import PackedSteps, has_state, pack

# Between these, a sum of masses cannot overflow, and a fraction of one is never rounded up to all of it.
_LEAST_MASS = 1e-280
_GREATEST_MASS = 1e280


class ReplayBuffer:
    """Holds the newest steps in the learner's process, and draws single steps or sequences from them.

    A step's *window* is the step and those after it that one draw reads. A step cannot be drawn while the rest of its
    window may still come. Any threads may call the buffer at once, and a call that fails has changed nothing. Ctrl-C
    and signal handlers wait for the end of a call, so a handler may save the buffer.

    Args:
        capacity: The most steps held. The oldest go first.
        n_step: The most steps in a drawn step's return. It must be 1 with `sequence_length`.
        gamma: The discount, from 0 to 1.
        alpha: A step's chance is in proportion to its priority to this power, so 0 is uniform.
        sequence_length: If given, a draw is an unroll of `burn_in + sequence_length` rows. With a recurrent policy
            it starts where a state was stored, which is at the first row of an unroll or episode that was added.
        burn_in: The rows at the start of a sequence that only warm up the state. It needs `sequence_length`. Some
            sequences begin with padding, so that an episode's first steps also come after these rows.
        max_bytes: A second limit, on `nbytes`.
        seed: With one, the same calls give the same draws.

    Raises:
        OptionError: If an option is out of range, or `capacity` cannot hold one window.
    """

    @checks_keywords
    def __init__(
        self,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float = 0.0,
        sequence_length: int | None = None,
        burn_in: int = 0,
        max_bytes: int | None = None,
        seed: int | None = None,
    ) -> None:
        self._options = BufferOptions(capacity, n_step, gamma, alpha, sequence_length, burn_in, max_bytes).checked()
        self._options.check_sizes()
        self._random = np.random.default_rng(None if seed is None else whole_number("seed", seed, minimum=0))
        self._contents: Contents | None = None
        self._lock = threading.Lock()
        self._adding = threading.Lock()
        """Held for all of an `add`. That takes `_lock` only once its steps are compressed, so that draws can go on."""

    def __len__(self) -> int:
        """The steps held, whether or not they can be drawn yet."""
        with deferred_signals, self._lock:
            return len(self._contents.store.steps) if self._contents else 0

    def __repr__(self) -> str:
        return f"ReplayBuffer({', '.join(f'{name}={value}' for name, value in self._options._asdict().items())})"

    @property
    def capacity(self) -> int:
        """The most steps that it holds."""
        return self._options.capacity

    @property
    def num_drawable(self) -> int:
        """The steps, or the sequences, that `sample` can draw now."""
        with deferred_signals, self._lock:
            return self._contents.sum_tree.count if self._contents else 0

    @property
    def nbytes(self) -> int:
        """The memory held now, bookkeeping included. This is what `max_bytes` bounds."""
        with deferred_signals, self._lock:
            return self._contents.occupancy.nbytes if self._contents else 0

    def add(self, batch: Mapping[str, Nest], priorities: ArrayLike | None = None, *, keep: bool = False) -> None:
        """Copies in a batch's steps, and evicts the oldest to make room.

        It leaves out replayed rows and padding. A step is joined to the rest of its episode by `eps_id`, `agent_id`,
        `t` and its observation. Of a batch that is larger than the buffer, the last rows stay.

        Args:
            batch: A train batch, one policy's part of one, a recorded batch, or a mapping of columns. It needs `obs`,
                `rewards`, and `new_obs` or what `next_obs()` needs. The first batch fixes the other columns and their
                dtypes and shapes, but any batch may lack `eps_id`, `t`, `weights_version` and the end flags.
            priorities: Of shape `[batch.count]`. By default the steps get the highest priority of those that can be
                drawn, or 1. A sequence gets that of its first row after the burn-in.
            keep: Whether the steps are never evicted. They still count toward both limits.

        Raises:
            BatchError: If a column is missing, or does not fit those that the buffer holds, or if unrolls or episodes
                with a recurrent state are so long that no sequence would reach their last steps.
            OptionError: If a priority is negative or not finite, or the limits leave no room beside the kept steps.
        """
        batch = as_batch(batch)
        keep = flag("keep", keep)
        masses = None
        if priorities is not None:
            masses = _masses_of(priorities, (batch.count,), self._options.alpha, "row of the batch")
        if not batch.count:
            return
        steps = new_steps(batch)
        if not len(steps.places):
            return
        if self._options.sequence_length and has_state(batch):
            self._check_sequences_reach_every_step(batch, steps, self._options.sequence_length)
        with deferred_signals, self._adding:
            contents, steps, packed = self._pack_to_fit(batch, steps, keep)
            with self._lock:
                contents.add(packed, None if masses is None else masses[steps.places], keep)
                contents.optional = [name for name in OPTIONAL if name in batch or name in contents.optional]
                self._contents = contents

    def _pack_to_fit(self, batch: SampleBatch, steps: NewSteps, keep: bool) -> tuple[Contents, NewSteps, PackedSteps]:
        """Of more steps than there is room for, the first are left out, as if they had been evicted."""
        options = self._options
        contents = self._contents
        offered = len(steps.places)
        kept = contents.occupancy.kept["steps"] if contents else 0
        count = min(offered, options.capacity - kept)
        limit = f"capacity={options.capacity}"
        while count >= (offered if keep else 1):
            newest = steps if count == offered else steps.take(slice(-count, None))
            packed = pack(batch, newest, contents.store.codecs if contents else None, bool(options.sequence_length))
            contents = contents or Contents(packed.codecs, options.limits, options.draw, self._random)
            if contents.occupancy.can_ever_fit(packed):
                return contents, newest, packed
            count = count * 3 // 4
            limit = f"max_bytes={options.max_bytes}"
        wanted = f"{offered} more steps with keep=True" if keep else "one more step"
        raise OptionError(f"{limit} leaves no room for {wanted}, beside the {kept} that are kept. Raise it.")

    def _check_sequences_reach_every_step(self, batch: SampleBatch, steps: NewSteps, sequence_length: int) -> None:
        unroll_length = batch.unroll_length or 0
        if unroll_length > sequence_length:
            raise BatchError(
                f"The batch holds a recurrent state only every {unroll_length} steps, and a sequence must start from "
                f"one, so with sequence_length={sequence_length} some steps could never be learnt from. Set the "
                f"stream's rollout_fragment_length to {sequence_length} or less, or sequence_length to {unroll_length}."
            )
        if not unroll_length:
            self._check_lengths(batch, steps, sequence_length)
        if self._options.burn_in and "t" not in batch:
            raise BatchError(
                "The batch has a recurrent state but no column 't', so the episodes' first steps cannot be found, and "
                "would only ever be burn-in. Give it 't', each row's place in its episode."
            )

    def _check_lengths(self, batch: SampleBatch, steps: NewSteps, sequence_length: int) -> None:
        """For sequences of any length, such as whole episodes, each of which has a state only at its first row."""
        offsets = batch.offsets
        assert offsets is not None
        sequences = offsets.searchsorted(steps.places, side="right") - 1
        lasts = np.flatnonzero(np.diff(sequences, append=len(offsets)))
        lengths = steps.places[lasts] - offsets[sequences[lasts]] + 1
        # A draw reaches burn_in + sequence_length rows from a state. Where the episode goes on, the last burn_in of
        # them must be those that only warm up the next state.
        needed = lengths - self._options.burn_in * steps.ends[lasts]
        if needed.max() > sequence_length:
            raise BatchError(
                f"The batch holds a recurrent state only at the start of {lengths[needed.argmax()]} steps, and a "
                f"sequence must start from one, so with sequence_length={sequence_length} some steps could never be "
                f"learnt from. Set sequence_length to suit the longest episode, here {needed.max()} or more. Or sample "
                f"with batch_mode='unrolls' and a rollout_fragment_length of {sequence_length} or less."
            )

    def sample(self, size: int, *, beta: float = 0.4) -> SampleBatch:
        """Makes independent draws, as new arrays.

        A step has the columns that were added. Its `rewards` is the discounted sum over up to `n_step` steps, and
        `new_obs`, the end flags and any `new_action_mask` or `new_state` are those after the last of them.
        `discounts` is gamma to that many steps, or 0 after a termination.

        A sequence is an unroll as in a train batch, with `initial_state`, `bootstrap_obs` and `final_obs`. Its
        `rewards` and `discounts` are each row's own. `valid` is false in any padding, before or after its steps.

        Args:
            size: The number of draws.
            beta: The exponent of the importance weights.

        Returns:
            A flat batch of `size` steps, or with `sequence_length` a batch of `size` unrolls. `replay_key` names each
            row's draw, and `replay_weight` is its importance weight, divided by the greatest that any could have had.

        Raises:
            BatchError: If `num_drawable` is 0.
            OptionError: If the draws would read over 100,000,000 steps, or take over 64 GiB.
        """
        size = whole_number("size", size)
        beta = real_number("beta", beta, allow_zero=True)
        with deferred_signals, self._lock:
            if self._contents is None:
                raise BatchError("The buffer is empty: add() some steps before sample().")
            self._options.check_draw(size, self._contents.step_bytes)
            if not self._contents.sum_tree.count:
                short = "follow no stored state by burn_in steps, " if self._options.sequence_length else ""
                raise BatchError(
                    f"None of the buffer's {len(self._contents.store.steps)} steps can be drawn yet: they wait for "
                    f"their successors, {short}or have the priority 0. Add more, until num_drawable is above 0."
                )
            return self._contents.sample(size, beta)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Gives earlier draws new priorities.

        Args:
            keys: Values of `replay_key`. One whose step was evicted is ignored, and of equal keys the last counts.
            priorities: Of the same shape, each finite and not negative.

        Raises:
            OptionError: If the shapes differ, a priority is unusable, or a key is not this buffer's.
        """
        keys = _numbers("keys", keys, whole=True)
        masses = _masses_of(priorities, keys.shape, self._options.alpha, "key")
        with deferred_signals, self._lock:
            if self._contents:
                self._contents.update(keys.ravel(), masses)
            elif keys.size:
                raise OptionError("The buffer is empty, so the keys are not its own.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the options, steps, priorities and random state to one file, which appears whole or not at all.

        Other threads' calls wait meanwhile. A file that cannot be written is a `StorageError`.
        """
        with deferred_signals, self._lock:
            write_buffer(path, SavedBuffer(self._options, self._random, self._contents))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file that `save` wrote, as a buffer that goes on exactly as the saved one would have.

        A file that is missing, damaged or of a newer format is a `StorageError`.
        """
        saved = read_buffer(path)
        buffer = cls(1)
        buffer._options = saved.options
        buffer._random = saved.random
        buffer._contents = saved.contents
        return buffer


def _numbers(name: str, values: ArrayLike, whole: bool = False) -> Array:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionTypeError(f"{name} cannot be read as an array: {error}") from error
    if array.size and array.dtype.kind not in ("iu" if whole else "iuf"):
        raise OptionTypeError(f"{name} must be {'whole ' if whole else ''}numbers, not {array.dtype}.")
    return array.astype(np.int64 if whole else np.float64, copy=False)


def _masses_of(priorities: ArrayLike, shape: tuple[int, ...], alpha: float, one_for: str) -> Array:
    """Each priority to the power `alpha`, as a flat array. Raises unless they are of that shape and all usable."""
    values = _numbers("priorities", priorities)
    if values.shape != shape:
        raise OptionError(f"priorities has shape {values.shape}, but needs one number for each {one_for}: {shape}.")
    values = values.ravel()
    if not values.size:
        return values
    # `argmin` takes a third of the time of `min`, and finds NaN too.
    least = values.item(values.argmin())
    greatest = values.item(values.argmax())
    if not (least >= 0 and greatest < math.inf):
        place = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[0]
        raise OptionError(f"priorities must be finite and zero or more, but number {place} is {values[place]}.")
    if greatest > 1 and alpha * math.log(greatest) > math.log(_GREATEST_MASS):
        raise OptionError(f"priorities holds {greatest}, which to the power alpha={alpha} is above {_GREATEST_MASS}.")
    masses = values**alpha
    return masses if least**alpha >= _LEAST_MASS else np.where(values > 0, np.maximum(masses, _LEAST_MASS), 0.0)
