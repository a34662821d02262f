"""Arranges a `[T, B]` view for one call of a module's `forward_sequence`."""

import numpy as np

from headrace.core.nest import Array


class SequenceLayout:
    """Says what goes into each cell of the module's `[length, B]` input, and in which cell each result is.

    A column holds its sequence's real rows without gaps. A successor must be valued with the memory that its row
    left, so each final observation follows its episode's last row, and the bootstrap observation comes last:

        view:    a1 a2 a3 b1 b2 .  .          (a3 ends its episode, and . is padding)
        layout:  a1 a2 a3 aF b1 b2 bB ...     (any further cell is an episode of one step, which nobody reads)

    All indices are into arrays with time and batch merged.

    Args:
        valid: `[T, B]`, true for the real rows.
        starts: `[T, B]`, true for each episode's first row.
        ends: The view's `final_index`.
        is_usable: A flag for each bootstrap and then each final observation. None leaves all successors out.
        first_step: Earlier steps, and their final observations, are left out.
    """

    def __init__(
        self, valid: Array, starts: Array, ends: tuple[Array, ...], is_usable: Array | None, first_step: int
    ) -> None:
        steps, width = valid.shape
        columns = np.arange(width)
        is_real = valid.copy()
        is_real[:first_step] = False
        is_end = np.zeros_like(is_real)
        if is_usable is not None:
            is_end[ends] = is_real[ends]
        cells_used = is_real.astype(np.int64) + is_end
        cells_so_far = cells_used.cumsum(0)
        # For padding this is the column's next cell, which holds the successor of the real row before it.
        times = cells_so_far - cells_used

        last_times = np.maximum(cells_so_far[-1] - 1, 0)
        # If a column's last real row ends an episode, the final observation is the bootstrap observation too.
        has_bootstrap = ~(is_end & (cells_so_far == cells_so_far[-1])).any(0)
        if is_usable is not None:
            last_times = np.where(has_bootstrap, cells_so_far[-1], last_times)
        length = int(last_times.max(initial=0)) + 1
        places = np.minimum(times, last_times) * width + columns

        self.row_places: Array = places[first_step:].ravel()
        """The cell that holds the results for each row of the view, from `first_step` on."""
        self.row_sources: Array = np.full(length * width, valid.argmax())
        """For each cell, the row whose action and mask it has."""
        self.row_sources[places[is_real]] = np.flatnonzero(is_real)
        self.obs_sources: Array = self.row_sources.copy()
        """For each cell, its index in the view's `obs`, `bootstrap_obs` and `final_obs`, joined in that order."""
        firsts = np.ones(length * width, bool)
        firsts[places[is_real]] = starts[is_real]
        self.successor_places: Array = np.zeros(0, np.int64)
        """The cell of each bootstrap and then each final observation."""
        if is_usable is not None:
            final_places = np.where(is_end[ends], places[ends] + width, 0)
            self.successor_places = np.concatenate([last_times * width + columns, final_places])
            placed = np.flatnonzero(is_usable & np.concatenate([has_bootstrap, is_end[ends]]))
            self.obs_sources[self.successor_places[placed]] = steps * width + placed
            firsts[self.successor_places[placed]] = False
        self.firsts: Array = firsts.reshape(length, width)
        """True where the module must begin afresh."""
