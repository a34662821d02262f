"""ReplayBuffer: replay for a learner that draws for itself."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from headrace.core.batch import SampleBatch
from headrace.core.checks import checks_keywords, flag, real_number, whole_number
from headrace.core.errors import BatchError, OptionError
from headrace.core.nest import Nest
from headrace.replay.buffer.buffer_file import SavedBuffer, read_buffer, write_buffer
from headrace.replay.buffer.contents import Contents
from headrace.replay.buffer.new_steps import OPTIONAL, NewSteps, as_batch, new_steps
from headrace.replay.buffer.options import BufferOptions
from headrace.replay.buffer.packing import PackedSteps, has_state, pack
from headrace.replay.buffer.priorities import masses_of, numbers

_log = logging.getLogger("headrace")


class ReplayBuffer:
    """Holds the newest `capacity` steps, in at most `max_bytes` of memory, and draws from them.

    A step's chance is in proportion to its priority to the power `alpha`, so `alpha=0` is uniform. A draw is one step
    with the return of up to `n_step`, discounted by `gamma`; or, with `sequence_length`, an unroll of
    `burn_in + sequence_length` rows. With a `seed`, the same calls give the same draws.

    Any threads may call it at once. A call that raises has changed nothing.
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
        self._random = np.random.default_rng(None if seed is None else whole_number("seed", seed, minimum=0))
        self._contents: Contents | None = None
        self._lock = threading.Lock()
        self._adding = threading.Lock()
        """Held for all of an `add`, which needs the other lock only once its steps are compressed."""
        self._warned = False

    def __len__(self) -> int:
        """The steps held, whether or not they can be drawn yet."""
        with self._lock:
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
        with self._lock:
            return self._contents.selector.count if self._contents else 0

    @property
    def nbytes(self) -> int:
        """The memory held now, bookkeeping included. This is what `max_bytes` bounds."""
        with self._lock:
            return self._contents.occupancy.nbytes if self._contents else 0

    def add(self, batch: Mapping[str, Nest], priorities: ArrayLike | None = None, *, keep: bool = False) -> None:
        """Copies in the steps of a train batch, of one policy's part of one, or of a recorded batch.

        It leaves out replayed rows and padding, joins each step to the rest of its episode, and evicts the oldest
        steps to make room. `priorities` has shape `[batch.count]`; without it, the steps get the highest priority so
        far. Steps added with `keep` are never evicted.
        """
        batch, keep, masses = as_batch(batch), flag("keep", keep), None
        if priorities is not None:
            masses = masses_of(priorities, (batch.count,), self._options.alpha, "row of the batch")
        if not batch.count or not len((steps := new_steps(batch)).places):
            return
        with self._adding:
            contents, steps, packed = self._pack_to_fit(batch, steps, keep)
            with self._lock:
                contents.add(packed, None if masses is None else masses[steps.places], keep)
                contents.optional = [name for name in OPTIONAL if name in batch or name in contents.optional]
                self._contents = contents
        self._warn_of_unseen_steps(batch)

    def _pack_to_fit(self, batch: SampleBatch, steps: NewSteps, keep: bool) -> tuple[Contents, NewSteps, PackedSteps]:
        """Of more steps than there is room for, the first are left out, as if they had been evicted."""
        options, contents, offered = self._options, self._contents, len(steps.places)
        kept = contents.occupancy.kept["steps"] if contents else 0
        count, limit = min(offered, options.capacity - kept), f"capacity={options.capacity}"
        while count >= (offered if keep else 1):
            newest = steps if count == offered else steps.take(slice(-count, None))
            packed = pack(batch, newest, contents.store.forms if contents else None, bool(options.sequence_length))
            contents = contents or Contents(packed.forms, options.limits, options.draw, self._random)
            if contents.occupancy.can_ever_fit(packed):
                return contents, newest, packed
            count, limit = count * 3 // 4, f"max_bytes={options.max_bytes}"
        wanted = f"{offered} more steps with keep=True" if keep else "one more step"
        raise OptionError(f"{limit} leaves no room for {wanted}, beside the {kept} that are kept. Raise it.")

    def _warn_of_unseen_steps(self, batch: SampleBatch) -> None:
        length, unroll_length = self._options.sequence_length, batch.unroll_length or 0
        if length and unroll_length > length and has_state(batch) and not self._warned:
            self._warned = True
            _log.warning(
                "Sequences start where a recurrent state is stored, which is every %d steps, so with "
                "sequence_length=%d some steps are never learnt from. Set rollout_fragment_length to %d or less.",
                *(unroll_length, length, length),
            )

    def sample(self, size: int, *, beta: float = 0.4) -> SampleBatch:
        """Makes `size` independent draws, as new arrays: a flat batch of steps, or a batch of `size` unrolls.

        A step has the columns that were added. Its `rewards` is the discounted sum over up to `n_step` steps, and
        `new_obs`, the end flags and any `new_action_mask` or `new_state` are those after the last of them.
        `discounts` is gamma to that many steps, or 0 after a termination. An unroll has `initial_state` and `valid`.

        `replay_key` names each draw. `replay_weight` is its importance weight for the exponent `beta`, divided by the
        greatest that any draw could have had.
        """
        size, beta = whole_number("size", size), real_number("beta", beta, allow_zero=True)
        with self._lock:
            if self._contents is None:
                raise BatchError("The buffer is empty: add() some steps before sample().")
            if not self._contents.selector.count:
                short = "start no sequence that outlasts burn_in, " if self._options.sequence_length else ""
                raise BatchError(
                    f"None of the buffer's {len(self._contents.store.steps)} steps can be drawn yet: they wait for "
                    f"their successors, {short}or have the priority 0. Add more, until num_drawable is above 0."
                )
            return self._contents.sample(size, beta)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Gives the draws with those values of `replay_key` new priorities. The two have one shape.

        A priority is finite and not negative. A key whose step was evicted is ignored, and of equal keys the last
        counts.
        """
        keys = numbers("keys", keys, whole=True)
        masses = masses_of(priorities, keys.shape, self._options.alpha, "key")
        with self._lock:
            if self._contents:
                self._contents.update(keys.ravel(), masses)
            elif keys.size:
                raise OptionError("The buffer is empty, so the keys are not its own.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the options, steps, priorities and random state to one file, which appears whole or not at all."""
        with self._lock:
            write_buffer(path, SavedBuffer(self._options, self._random, self._contents))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """A buffer that goes on exactly as the saved one would have. A damaged file is a `StorageError`."""
        options, random, contents = read_buffer(path)
        buffer = cls(**options._asdict())
        buffer._random, buffer._contents = random, contents
        return buffer
