"""The env and the network that Headrace and the peers share."""

import gymnasium
import numpy as np
import torch
from torch import nn


def env_options(env: str) -> dict[str, int]:
    """As Headrace makes it: ALE would otherwise start a thread for each env."""
    if not env.startswith("ALE/"):
        return {}
    import ale_py

    gymnasium.register_envs(ale_py)
    return {"num_threads": 1}


def vector_env(env: str, num_envs: int) -> gymnasium.vector.VectorEnv:
    """The native vector env. After each episode's end it spends one step, a filler, on the reset."""
    return gymnasium.make_vec(env, num_envs, vectorization_mode="vector_entry_point", **env_options(env))


class TinyPong(nn.Module):
    """Sees every twelfth pixel, so that the emulator and the transport are what is measured."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(4 * 7 * 7, 6)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.head(obs[:, :, ::12, ::12].flatten(1) / 255)


def network(env: str) -> nn.Module:
    """Gives logits. Everyone gets the same weights, and so episodes of the same length."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if env.startswith("ALE/"):
            return TinyPong()
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


def choose(logits: torch.Tensor, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Actions and their log-probabilities. Headrace draws in NumPy, so the peers are spared torch.distributions."""
    scores = logits.numpy()
    actions = (scores + rng.gumbel(size=scores.shape)).argmax(1)
    return actions, scores[np.arange(len(scores)), actions] - np.logaddexp.reduce(scores, 1)
