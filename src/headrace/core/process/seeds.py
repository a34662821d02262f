"""Gives each learner and each worker's process random numbers of its own, from one seed."""

import random
import sys
from collections.abc import Sequence

import numpy as np


def seed_of_rank(seed: int | None, rank: int) -> int | None:
    """Rank 0 keeps the seed, so that a lone learner's run does not depend on there being ranks."""
    if seed is None or not rank:
        return seed
    return int(np.random.SeedSequence([seed, rank]).generate_state(1, np.uint64)[0])


def seed_global_generators(entropy: Sequence[int] | None, stage: int) -> None:
    """Seeds `random`, NumPy and, if it is imported, torch. Each stage of a process's life gets other seeds.

    With no `entropy` the seeds are random, since the user's code may have seeded all workers alike.
    """
    seeds = np.random.SeedSequence(entropy, spawn_key=(stage,)).generate_state(3).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch = sys.modules.get("torch")
    if torch:
        torch.manual_seed(seeds[2])
