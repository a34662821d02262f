"""Envs for the tests of stepping. Their processes import this module, so it must stay light."""

import os
import random
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np

import headrace
from headrace.testing import CountingEnv

LENGTHS = (5, 1, 12)


class Uneven(CountingEnv):
    """Counts, with random delays. It returns the same array and info each time, and tells where it runs.

    `faults` is a folder. A file there named `raise`, `exit` or `hang` makes one env do so, in mid-episode.
    """

    def __init__(self, faults=None, delay_s=0.001):
        super().__init__(LENGTHS)
        self.level = 0
        self.made_in = headrace.worker_context()
        self.draws = np.random.random(), random.random()
        self._faults = faults and Path(faults)
        self._delay_s = delay_s
        self._places = {self.place()}
        self._obs = np.zeros(4, np.int64)
        self._info = {}

    def place(self):
        return os.getpid(), threading.get_ident()

    def places(self):
        """Everywhere that it has been made, stepped, reset or asked."""
        return self._places | {self.place()}

    def _report(self, obs):
        self._places.add(self.place())
        time.sleep(self._delay_s * random.choice([0, 0, 1, 4]))
        self._obs[:] = obs
        self._info.update(t=int(obs[2]), level=self.level, pid=os.getpid(), trail=np.full(3, obs[2]))
        return self._obs

    def reset(self, *, seed=None, options=None):
        return self._report(super().reset(seed=seed)[0]), self._info

    def step(self, action):
        obs, *rest, _ = super().step(action)
        if self._faults and obs[2] == 3:
            self._fail_if_told()
        return self._report(obs), *rest, self._info

    def _fail_if_told(self):
        if taken(self._faults / "raise"):
            raise RuntimeError("The simulator is on fire.")
        if taken(self._faults / "exit"):
            os._exit(7)
        if taken(self._faults / "hang"):
            wait_for(self._faults / "go")

    def close(self):
        if self._faults:
            with open(self._faults / "closed", "a") as file:
                file.write(f"{self.places() == {self.place()}}\n")


class Waiting(Uneven):
    """Its first env waits in `reset`, as for a client, until the folder has a file `go`."""

    def reset(self, *, seed=None, options=None):
        if self.made_in.env_index == 0:
            (self._faults / "waiting").touch()
            wait_for(self._faults / "go")
        return super().reset(seed=seed)


class Masked(Uneven):
    """Allows only the action `t % 3`."""

    def __init__(self):
        super().__init__()
        self.action_space = gymnasium.spaces.Discrete(3)

    def _report(self, obs):
        self._info["action_mask"] = (np.arange(3) == obs[2] % 3).astype(np.int8)
        return super()._report(obs)


class Picky(Uneven):
    def __setattr__(self, name, value):
        if name == "level" and value < 0:
            raise ValueError("No such level.")
        super().__setattr__(name, value)


def normalised():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


def spread():
    from mpe2.simple_spread import simple_spread

    return simple_spread.parallel_env(max_cycles=5)


def tictactoe():
    from pettingzoo.classic import tictactoe_v3

    return tictactoe_v3.env()


class AlwaysFails(Uneven):
    def step(self, action):
        raise KeyError(os.getpid())


class OldGym(Uneven):
    def step(self, action):
        return super().step(action)[:4]


class Odd(gymnasium.Env):
    """Its frames are far larger than a socket's buffer, and so are its actions. Its info cannot be pickled."""

    action_space = gymnasium.spaces.Box(0, 1, (100_000,))
    observation_space = gymnasium.spaces.Dict(
        frame=gymnasium.spaces.Box(0, 255, (600, 500), np.uint8), name=gymnasium.spaces.Text(3, charset="0123456789")
    )

    def __init__(self, has_lock):
        self._info = {"lock": threading.Lock()} if has_lock else {}
        self._info["itself"] = self._info
        self._t = 0

    def _obs(self):
        return {"frame": np.full((500, 600), self._t, np.uint8).T, "name": str(self._t)}

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return self._obs(), {}

    def step(self, action):
        self._t += 1
        return self._obs(), np.float32(action[-1]), False, False, {"t": self._t, **self._info}


def taken(path):
    """True for only one of those who ask."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    return True


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def assert_rows_are_right(batch, may_be_cut=False):
    """For `Uneven` and `CountingPolicy`. Where an env was lost, an episode `may_be_cut` short."""
    obs, after, t = batch["obs"], batch.next_obs(), batch["t"]
    assert (obs[:, 2] == t).all() and (batch["state_in"] == t).all() and (batch["rewards"] == t + 1).all()
    assert (after[:, :2] == obs[:, :2]).all() and (after[:, 2] == t + 1).all()
    assert (after[:, 3] == batch["actions"]).all()
    is_last = t + 1 == np.take(LENGTHS, obs[:, 1] % len(LENGTHS))
    assert (batch["terminateds"] == (is_last & (obs[:, 1] % 2 == 0))).all()
    assert batch.episode_ends()[is_last].all() and (may_be_cut or is_last[batch.episode_ends()].all())
    follows = ~batch.episode_ends()[:-1]
    follows[batch.offsets[1:-1] - 1] = False
    assert (obs[1:][follows] == after[:-1][follows]).all()
    assert (batch["eps_id"][1:] == batch["eps_id"][:-1])[follows].all()
