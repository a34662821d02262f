"""Successors of large images, without a second copy of them."""

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.batch import SampleBatch
from headrace.core.nest import Array, Nest

_SMALLEST_ROW_BYTES = 4096
_SHORTEST_MEAN_RUN = 8


class ShiftedObs:
    """Stands for a `new_obs` array: row i is `obs[i + 1]`, but `lasts[k]` where i + 1 is `stops[k]`."""

    def __init__(self, obs: Array, stops: Array, lasts: Array) -> None:
        self.obs, self.stops, self.lasts = obs, stops, lasts
        self.dtype, self.shape, self.ndim, self.size = obs.dtype, obs.shape, obs.ndim, obs.size
        self.nbytes = lasts.nbytes

    def __len__(self) -> int:
        return len(self.obs)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.concatenate(self.parts()[1], dtype=dtype)

    def __getitem__(self, index: slice | Array) -> "ShiftedObs | Array":
        if not isinstance(index, slice) or index.step:
            return np.asarray(self)[index]
        start, stop, _ = index.indices(len(self))
        inside = (start < self.stops) & (self.stops <= stop)
        stops, lasts = self.stops[inside], self.lasts[inside]
        if stop not in stops:
            stops, lasts = np.append(stops, stop), np.concatenate([lasts, self.obs[stop : stop + 1]])
        return ShiftedObs(self.obs[index], stops - start, lasts)

    def parts(self) -> tuple[list[Array], list[Array]]:
        """`obs` and its successors, each cut into views so that the long ones are the same in both."""
        before, after, start = [], [], 0
        for index, stop in enumerate(self.stops.tolist()):
            shared = self.obs[start + 1 : stop]
            before += [self.obs[start : start + 1], shared]
            after += [shared, self.lasts[index : index + 1]]
            start = stop
        return before, after


def shifted_if_large(batch: SampleBatch, ends: Array) -> Nest:
    """`batch.next_obs()`, or a `ShiftedObs` where that saves work."""
    obs, offsets, bootstrap, final = batch["obs"], batch.offsets, batch.bootstrap_obs, batch.final_obs
    alike = all(
        type(x) is np.ndarray and x.dtype == np.uint8 and x.shape[1:] == obs.shape[1:] for x in (obs, bootstrap, final)
    )
    if alike and offsets is not None and obs[0].nbytes >= _SMALLEST_ROW_BYTES:
        rows = np.union1d(np.flatnonzero(ends), offsets[1:] - 1)
        if len(rows) * _SHORTEST_MEAN_RUN <= batch.count:
            lasts = bootstrap[offsets[1:].searchsorted(rows, side="right")]
            lasts[ends[rows]] = final
            return ShiftedObs(obs, rows + 1, lasts)
    return batch.next_obs()
