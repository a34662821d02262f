"""TorchRL's MultiAsyncCollector and AsyncBatchedCollector.

TorchRL refuses next-step autoreset, so the native vector env gets an adapter. In its favour: the adapter never reports
`done`, which spares it all reset work; fillers stay in the data and are only left out of the count; observations are
stored once; fragments are not joined. It differs in that weights and data pass through shared memory, so workers see
new weights at their next step, and that it keeps one request in flight a worker.

The AsyncBatchedCollector sends every env's step to an inference server. It is tried on the uneven envs, for which it
is made. On fast envs it is far slower, with networks this small.
"""

import os
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import AsyncBatchedCollector, MultiAsyncCollector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules.inference_server import InferenceServerConfig

from comparison.envs import Uneven, vector_env
from comparison.models import choose, network
from comparison.timing import Sampler, Tally, Totals
from comparison.workloads import FRAGMENT_LENGTH, NUM_WORKERS, Workload


class NativeEnv(EnvBase):
    def __init__(self, env: str, num_envs: int) -> None:
        super().__init__(batch_size=[num_envs])
        self._env = vector_env(env, num_envs)
        example = torch.from_numpy(self._env.observation_space.sample())
        self.observation_spec = Composite(observation=Unbounded(example.shape, dtype=example.dtype), shape=[num_envs])
        self.action_spec = Categorical(int(self._env.single_action_space.n), [num_envs])
        self.reward_spec = Composite(
            reward=Unbounded([num_envs, 1]), ended=Categorical(2, [num_envs, 1], dtype=torch.bool), shape=[num_envs]
        )
        self._never = torch.zeros(num_envs, 1, dtype=torch.bool)

    def _set_seed(self, seed: int | None) -> None:
        self._env.reset(seed=seed)

    def _reset(self, tensordict: TensorDict | None, **kwargs: Any) -> TensorDict:
        return TensorDict({"observation": torch.from_numpy(self._env.reset()[0])}, self.batch_size)

    def _step(self, tensordict: TensorDict) -> TensorDict:
        obs, rewards, terminateds, truncateds, _ = self._env.step(tensordict.get("action").numpy())
        entries = {
            "observation": torch.from_numpy(obs),
            "reward": torch.from_numpy(rewards.astype(np.float32, copy=False)[:, None]),
            "ended": torch.from_numpy((terminateds | truncateds)[:, None]),
            "done": self._never,
            "terminated": self._never,
        }
        return TensorDict._new_unsafe(entries, self.batch_size)


class UnevenEnv(EnvBase):
    """One env, for the AsyncBatchedCollector. It resets within an episode's last step, so it has no fillers."""

    def __init__(self) -> None:
        super().__init__()
        self._env = Uneven()
        self.observation_spec = Composite(observation=Unbounded(Uneven.observation_space.shape))
        self.action_spec = Categorical(int(Uneven.action_space.n))
        self.reward_spec = Unbounded([1])
        self._never = torch.zeros(1, dtype=torch.bool)

    def _set_seed(self, seed: int | None) -> None:
        self._env.reset(seed=seed)

    def _reset(self, tensordict: TensorDict | None, **kwargs: Any) -> TensorDict:
        return TensorDict({"observation": torch.from_numpy(self._env.reset()[0])})

    def _step(self, tensordict: TensorDict) -> TensorDict:
        obs, reward, terminated, _, _ = self._env.step(tensordict.get("action").item())
        entries = {
            "observation": torch.from_numpy(self._env.reset()[0] if terminated else obs),
            "reward": torch.tensor([reward]),
            "done": self._never,
            "terminated": self._never,
        }
        return TensorDict._new_unsafe(entries, self.batch_size)


class Policy(TensorDictModuleBase):
    def __init__(self, env: str) -> None:
        super().__init__()
        self.in_keys, self.out_keys = ["observation"], ["action", "action_logp", "value", "version"]
        self.network = network(env)
        # It travels with the weights, so each row shows which of them really chose its action.
        self.register_buffer("version", torch.zeros(1))
        self._rng: dict[int, np.random.Generator] = {}

    def forward(self, tensordict: TensorDict) -> TensorDict:
        return self._act(tensordict, *self.network(tensordict.get("observation")))

    def _act(self, tensordict: TensorDict, logits: torch.Tensor, values: torch.Tensor) -> TensorDict:
        # Each process needs a generator of its own.
        rng = self._rng.get(os.getpid()) or self._rng.setdefault(os.getpid(), np.random.default_rng())
        actions, logp, values = choose(logits.detach(), values.detach(), rng)
        versions = np.full(len(actions), self.version.item(), np.float32)
        for key, array in zip(self.out_keys, (actions, logp, values, versions), strict=True):
            tensordict.set(key, torch.from_numpy(array))
        return tensordict


class MultiAsync(Sampler):
    def __init__(self, workload: Workload, workers: int = NUM_WORKERS, compiled: bool = False) -> None:
        self._policy = Policy(workload.env)
        if compiled:  # The compiler cannot follow NumPy's generator.
            Policy._act = torch.compiler.disable(Policy._act)
        self._collector = MultiAsyncCollector(
            [partial(NativeEnv, workload.env, workload.slots(workers))] * workers,
            self._policy,
            frames_per_batch=workload.slots(workers) * FRAGMENT_LENGTH,
            num_threads=1,
            trust_policy=True,
            use_buffers=True,
            compact_obs=True,
            compile_policy=compiled,
        )
        self._fragments = iter(self._collector)
        self._workers = workers
        self._tally = Tally(workers)

    def next_batch(self) -> list[TensorDict]:
        if self._tally.advance_if_due():
            self._policy.version.fill_(self._tally.version)
            self._collector.update_policy_weights_()
        batch = [next(self._fragments) for _ in range(self._workers)]
        for fragment in batch:
            fillers = int(fragment["next", "ended"].sum())
            self._tally.take(fragment.numel() - fillers, float(fragment["version"].double().mean()))
        return batch

    def totals(self) -> Totals:
        return self._tally.totals()

    def close(self) -> None:
        self._collector.shutdown()


class AsyncBatched(Sampler):
    def __init__(
        self, workload: Workload, env_backend: str, transport: str = "driver", min_batch_size: int = 1, **options: Any
    ) -> None:
        """With processes, `transport="auto"` has each env talk straight to an inference process."""
        self._policy = Policy(workload.env)
        source = {"policy_factory": partial(Policy, workload.env)} if transport == "auto" else {"policy": self._policy}
        self._collector = AsyncBatchedCollector(
            [UnevenEnv] * (NUM_WORKERS * workload.num_envs),
            frames_per_batch=workload.train_batch_size,
            env_backend=env_backend,
            transport=transport,
            server_config=InferenceServerConfig(min_batch_size=min_batch_size, timeout=0.001),
            **source,
            **options,
        )
        self._batches = iter(self._collector)
        self._tally = Tally()

    def next_batch(self) -> TensorDict:
        if self._tally.advance_if_due():
            self._policy.version.fill_(self._tally.version)
            self._collector.update_policy_weights_(self._policy)
        batch = next(self._batches)
        for versions in batch["version"].chunk(NUM_WORKERS):
            self._tally.take(versions.numel(), float(versions.double().mean()))
        return batch

    def totals(self) -> Totals:
        return self._tally.totals()

    def close(self) -> None:
        self._collector.shutdown()


def collector(workload: Workload, batched: bool = False, **options: Any) -> Sampler:
    # Its workers then need not import torch again, which shortens its start-up.
    torch.multiprocessing.set_start_method("fork", force=True)
    return (AsyncBatched if batched else MultiAsync)(workload, **options)
