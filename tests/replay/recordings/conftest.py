import itertools

import numpy as np
import pytest

from headrace import SampleBatch, read_recording
from headrace.core import nest

SPACES = {
    "vector": lambda n: (n[:, None] / [3, 7]).astype(np.float32),
    "scalar": lambda n: n,
    "image": lambda n: ((n[:, None] + np.arange(3 * 5 * 7)) % 256).astype(np.uint8).reshape(-1, 3, 5, 7),
    "large image": lambda n: np.tile(SPACES["image"](n), (1, 1, 7, 7)),
    "large nested": lambda n: {
        "depth": SPACES["large image"](n)[:, 0].astype(np.float32) / 4,
        "pair": (SPACES["large image"](n) * (n % 3 > 0)[:, None, None, None].astype(np.uint8), n),
    },
    "nested": lambda n: {
        "id": n,
        "eye": {"left": SPACES["image"](n)},
        "pair": (SPACES["vector"](n).astype(np.float16), n % 2 == 0),
    },
}


class Steps:
    """Environments whose observation is made from 1000 * eps_id + t, so that any misplaced row shows."""

    def __init__(self, space="vector", num_envs=3, episode_length=lambda eps_id: 1 + eps_id * 5 % 11):
        self.observe, self.episode_length = SPACES[space], episode_length
        self._ids = itertools.count(num_envs)
        self._places = [(env, 0) for env in range(num_envs)]
        self._given = []

    def fragment(self, length):
        rows = []
        for env, (eps_id, t) in enumerate(self._places):
            for _ in range(length):
                ended = t + 1 == self.episode_length(eps_id)
                rows.append((eps_id, t, ended))
                eps_id, t = (next(self._ids), 0) if ended else (eps_id, t + 1)
            self._places[env] = eps_id, t
        eps_id, t, ended = map(np.array, zip(*rows, strict=True))
        number = 1000 * eps_id + t
        columns = {
            "obs": self.observe(number),
            "actions": (number % 3).astype(np.int32),
            "rewards": (t / 4).astype(np.float32),
            "terminateds": ended & (eps_id % 3 > 0),
            "truncateds": ended & (eps_id % 3 == 0),
            "eps_id": eps_id,
            "t": t,
            "weights_version": np.full(len(t), len(self._given)),
            "action_logp": -(number / 9).astype(np.float32),
        }
        known = {"new_obs": self.observe(number + 1), "module_id": np.full(len(t), "default_policy")}
        self._given.append(nest.map_leaves(np.array, columns | known))
        return SampleBatch(
            columns,
            unroll_length=length,
            bootstrap_obs=self.observe(number[length - 1 :: length] + 1),
            final_obs=self.observe(number[ended] + 1),
        )

    def expected(self):
        return nest.concatenate(self._given)


@pytest.fixture(scope="session")
def steps():
    return Steps


@pytest.fixture(scope="session")
def read_all():
    return lambda path, **options: dict(SampleBatch.concat_samples(read_recording(path, **options)))


@pytest.fixture(scope="session")
def assert_same():
    def check(found, expected, any_order=False):
        if any_order:
            found, expected = (nest.take(x, np.lexsort((x["t"], x["eps_id"]))) for x in (found, expected))
        (ours, structure), (theirs, expected_structure) = nest.flatten(found), nest.flatten(expected)
        assert structure == expected_structure
        for path, a, b in zip(nest.paths(structure), ours, theirs, strict=True):
            np.testing.assert_array_equal(a, b, err_msg=str(path), strict=True)

    return check
