"""Small batches for the tests of ReplayBuffer."""

import numpy as np


def piece(episode, start, stop, end=None, **columns):
    """Recorded steps of one episode. Each sees `[episode, t]` and pays 1; `end` names the last one's flag."""
    t = np.arange(start, stop + 1)
    obs = np.stack([np.full(len(t), episode), t], axis=1).astype(np.float32)
    steps = {"obs": obs[:-1], "new_obs": obs[1:], "actions": t[:-1] % 2, "rewards": np.ones(len(t) - 1, np.float32)}
    steps |= {name: (t[1:] == stop) & (name == end) for name in ("terminateds", "truncateds")}
    return steps | {"eps_id": np.full(len(t) - 1, episode), "t": t[:-1]} | columns


def film(episode, length, size=24, noise=False):
    """An episode that sees stacks of four frames, and in which no frame comes twice."""
    random = np.random.default_rng(episode)
    frames = random.integers(256, size=(length + 4, size, size if noise else 1), dtype=np.uint8)
    stacks = np.stack([np.broadcast_to(frames, (length + 4, size, size))[age:][: length + 1] for age in range(4)], 1)
    return piece(episode, 0, length, "terminateds", obs=stacks[:-1], new_obs=stacks[1:])


def rows(columns, index):
    return {name: value[index] for name, value in columns.items()}


def windows(buffer, episode=None):
    """For each `t` that can be drawn of an episode made by `piece`, the steps in its return. Needs `gamma=1`."""
    drawn = buffer.sample(30 * buffer.num_drawable)
    assert (drawn["new_obs"] - drawn["obs"] == np.outer(drawn["rewards"], [0, 1])).all()
    own = drawn["obs"][:, 0] == episode if episode is not None else slice(None)
    return dict(zip(drawn["obs"][own, 1].tolist(), drawn["rewards"][own].tolist(), strict=True))
