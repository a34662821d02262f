"""Hands the very same ready-made fragments and weights to contestants in different environments."""

from pathlib import Path

import numpy as np

from comparison.workloads import FRAGMENT_LENGTH, Workload

Arrays = dict[str, np.ndarray]


def save(workload: Workload, folder: Path) -> int:
    """Returns the number of different fragments."""
    from headrace.bench import ready_made  # The peers' environments lack what it needs.

    if workload.num_envs == 1:
        fragments, sizes = ready_made.vector_fragment(FRAGMENT_LENGTH), ready_made.VECTOR_WEIGHTS
    else:
        fragments = ready_made.atari_fragment(workload.env, workload.num_envs, FRAGMENT_LENGTH)
        sizes = ready_made.ATARI_WEIGHTS
    for index, columns in enumerate(fragments):
        np.savez(folder / f"fragment-{index:03d}.npz", **columns)
    np.savez(folder / "weights.npz", **ready_made.random_weights(sizes))
    return len(fragments)


def load() -> tuple[list[Arrays], Arrays]:
    """The fragments and the weights, from the folder that the contestant was started in."""
    return [dict(np.load(path)) for path in sorted(Path().glob("fragment-*.npz"))], dict(np.load("weights.npz"))
