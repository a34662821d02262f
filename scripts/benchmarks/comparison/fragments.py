"""Hands the very same ready-made fragment and weights to contestants in different environments."""

from pathlib import Path

import numpy as np

from comparison.workloads import FRAGMENT_LENGTH, Workload

_FILES = ("columns.npz", "weights.npz")


def save(workload: Workload, folder: Path) -> None:
    from headrace.bench import ready_made  # The peers' environments lack what it needs.

    if workload.num_envs == 1:
        columns, sizes = ready_made.vector_fragment(FRAGMENT_LENGTH), ready_made.VECTOR_WEIGHTS
    else:
        columns = ready_made.atari_fragment(workload.env, workload.num_envs, FRAGMENT_LENGTH)
        sizes = ready_made.ATARI_WEIGHTS
    for name, arrays in zip(_FILES, (columns, ready_made.random_weights(sizes)), strict=True):
        np.savez(folder / name, **arrays)


def load() -> list[dict[str, np.ndarray]]:
    """The columns and the weights, from the folder that the contestant was started in."""
    return [dict(np.load(name)) for name in _FILES]
