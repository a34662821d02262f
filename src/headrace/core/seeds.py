"""Gives each of several learners random numbers of its own, from one seed."""

import numpy as np


def seed_of_rank(seed: int | None, rank: int) -> int | None:
    """Rank 0 keeps the seed, so that a lone learner's run does not depend on there being ranks."""
    if seed is None or not rank:
        return seed
    return int(np.random.SeedSequence([seed, rank]).generate_state(1, np.uint64)[0])
