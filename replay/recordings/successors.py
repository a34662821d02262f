"""The column `new_obs` of large observations, without a second copy of them, which would slow writing."""

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.nest import Array, Nest

_SMALLEST_ROW_BYTES = 4096


class Successors:
    """Stands for the array that its chunks make when laid end to end. Most are views of `obs`."""

    def __init__(self, chunks: list[Array]) -> None:
        self.chunks = chunks
        self.dtype = chunks[0].dtype
        self.itemsize = self.dtype.itemsize
        self.shape = sum(map(len, chunks)), *chunks[0].shape[1:]
        self.nbytes = sum(chunk.nbytes for chunk in chunks)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.concatenate(self.chunks, dtype=dtype)

    def __getitem__(self, index: slice | Array) -> "Successors | Array":
        if not isinstance(index, slice):
            return np.asarray(self)[index]
        start, stop, _ = index.indices(len(self))
        chunks = []
        for chunk in self.chunks:
            if start < len(chunk) and stop > 0:
                chunks.append(chunk[max(start, 0) : stop])
            start -= len(chunk)
            stop -= len(chunk)
        return Successors(chunks or [self.chunks[0][:0]])


def successors_of(batch: SampleBatch) -> Nest:
    """`batch.next_obs()`, or `Successors` where that saves work."""
    obs = batch["obs"]
    offsets = batch.offsets
    bootstrap = batch.bootstrap_obs
    final = batch.final_obs
    if offsets is None or not all(type(part) is np.ndarray for part in (obs, bootstrap, final)):
        return batch.next_obs()
    are_alike = all((part.dtype, part.shape[1:]) == (obs.dtype, obs.shape[1:]) for part in (bootstrap, final))
    if not are_alike or obs.dtype.kind not in "biuf" or not obs.dtype.isnative or obs[0].nbytes < _SMALLEST_ROW_BYTES:
        return batch.next_obs()
    # These rows have a successor that is not the next row's obs.
    lasts = dict(zip((offsets[1:] - 1).tolist(), bootstrap, strict=True))
    lasts |= dict(zip(np.flatnonzero(batch.episode_ends()).tolist(), final, strict=True))
    chunks = []
    start = 0
    for row in sorted(lasts):
        chunks += [obs[start + 1 : row + 1], lasts[row][None]]
        start = row + 1
    return Successors([chunk for chunk in chunks if len(chunk)])
