"""Lets RLlib's SingleAgentEnvRunner feed an aggregator."""

import hashlib
from typing import Any

import numpy as np

from headrace.core import nest
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.nest import Nest


class EnvRunnerAdapter:
    """Makes RLlib's `SingleAgentEnvRunner` a `Worker`, so that its actor can feed an aggregator.

    ```python
    actor = ray.remote(EnvRunnerAdapter).remote(lambda: SingleAgentEnvRunner(config=config))
    ```

    Args:
        make_runner: A callable that returns the runner, or the runner itself.

    Attributes:
        runner: The env runner.
    """

    def __init__(self, make_runner: Any) -> None:
        self.runner = make_runner() if callable(make_runner) else make_runner
        self._sequence = 0

    def set_weights(self, weights: Nest) -> None:
        """Loads an RLModule's state, as its `get_state()` gives it, into the runner."""
        self._sequence += 1  # The runner silently ignores a number that is not higher than the last.
        self.runner.set_state({"rl_module": weights, "weights_seq_no": self._sequence})

    def get_weights(self) -> Nest:
        """The state of the runner's RLModule."""
        return self.runner.module.get_state()

    def sample(self) -> SampleBatch:
        """Samples once, as the runner's config says, and joins its pieces of episodes into one flat batch.

        The columns are `obs`, `new_obs`, `actions`, `rewards`, `terminateds`, `truncateds`, `eps_id` (a hash of RLlib's
        id), `t` and the module's extra outputs. With several envs a runner, the pieces of different envs follow one
        another: tell them apart by `eps_id`, not by unroll.
        """
        return SampleBatch.concat_samples(_rows(episode) for episode in self.runner.sample() if len(episode))


def _rows(episode: Any) -> SampleBatch:
    episode.to_numpy()
    count = len(episode)
    last = np.arange(count) == count - 1
    obs = episode.get_observations(slice(0, count + 1))
    return SampleBatch(
        {name: episode.get_extra_model_outputs(name, slice(0, count)) for name in episode.extra_model_outputs}
        | {
            "obs": nest.take(obs, slice(None, -1)),
            "new_obs": nest.take(obs, slice(1, None)),
            "actions": episode.get_actions(slice(0, count)),
            "rewards": np.asarray(episode.get_rewards(slice(0, count)), np.float32),
            "terminateds": last & episode.is_terminated,
            "truncateds": last & episode.is_truncated,
            "eps_id": np.full(count, int.from_bytes(hashlib.blake2b(episode.id_.encode(), digest_size=7).digest())),
            "t": episode.t_started + np.arange(count),
        }
    )
