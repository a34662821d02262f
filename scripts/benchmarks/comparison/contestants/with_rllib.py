"""RLlib's SingleAgentEnvRunner, as lean as its settings allow. Its Ray is started as Headrace's is.

In its favour: the default connectors give way to the least that works; the runners are driven directly, with weights,
sample and metrics in one round trip; and the episodes are never joined into a train batch, which RLlib leaves to its
learner. It has to use the Gymnasium that it pins.
"""

from typing import Any

import numpy as np
import ray
import torch
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.core.rl_module.torch.torch_compile_config import TorchCompileConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from comparison.envs import env_options
from comparison.models import choose, network
from comparison.timing import Sampler, Tally, Totals
from comparison.workloads import FRAGMENT_LENGTH, NUM_WORKERS, REQUESTS_IN_FLIGHT, Workload
from headrace.cluster.embedded_ray import start_embedded


class Module(TorchRLModule):
    def setup(self) -> None:
        self.network = network(self.model_config["env"])
        self._rng = np.random.default_rng()
        self._choose = choose
        if self.model_config.get("compiled"):
            # The runner does not read `torch_compile_worker`. The compiler cannot follow NumPy's generator.
            self._choose = torch.compiler.disable(choose)
            self.compile(TorchCompileConfig("inductor"))

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        with torch.inference_mode():
            actions, logp, values = self._choose(*self.network(batch["obs"]), self._rng)
        return {"actions": actions, "action_logp": logp, "vf_preds": values}


class LastObservations(ConnectorV2):
    def __call__(self, *, obs: list[np.ndarray], **kwargs: Any) -> dict[str, Any]:
        return {"obs": torch.from_numpy(np.array(obs))}


class Runner(SingleAgentEnvRunner):
    def make_env(self) -> None:
        env_options(self.config.env)  # Registers ALE's ids in this process.
        super().make_env()

    def serve(self, state: dict[str, Any] | None) -> tuple[list[Any], Any]:
        if state:
            self.set_state(state)
        # A runner holds on to every episode until its metrics are read.
        return self.sample(), self.get_metrics()


def _config(workload: Workload, workers: int, vectorize: str, compiled: bool) -> IMPALAConfig:
    return (
        IMPALAConfig()
        .environment(workload.env, env_config=env_options(workload.env), disable_env_checking=True)
        .env_runners(
            num_env_runners=workers,
            num_envs_per_env_runner=workload.slots(workers),
            gym_env_vectorize_mode=vectorize,
            rollout_fragment_length=FRAGMENT_LENGTH,
            env_to_module_connector=lambda env, spaces, device: LastObservations(),
            add_default_connectors_to_env_to_module_pipeline=False,
            add_default_connectors_to_module_to_env_pipeline=False,
        )
        .rl_module(rl_module_spec=RLModuleSpec(Module, model_config={"env": workload.env, "compiled": compiled}))
    )


class EnvRunners(Sampler):
    def __init__(
        self,
        workload: Workload,
        workers: int = NUM_WORKERS,
        vectorize: str = "vector_entry_point",
        compiled: bool = False,
    ) -> None:
        start_embedded(workers)
        actor = ray.remote(num_cpus=1, enable_task_events=False)(Runner)
        config = _config(workload, workers, vectorize, compiled)
        runners = [actor.remote(config=config, worker_index=index + 1) for index in range(workers)]
        if workers > NUM_WORKERS:  # Else the first to start would fill batches while the others still import.
            ray.get([runner.ping.remote() for runner in runners])
        self._learner = Module(model_config={"env": workload.env})
        self._workers = workers
        self._tally = Tally(workers)
        self._state: dict[str, Any] | None = None
        self._version_sent = dict.fromkeys(runners, 0)
        self._in_flight: dict[Any, tuple[Any, int]] = {}
        for runner in runners * REQUESTS_IN_FLIGHT:
            self._request(runner)

    def _request(self, runner: Any) -> None:
        version = self._tally.version
        state = self._state if self._version_sent[runner] < version else None
        self._version_sent[runner] = version
        self._in_flight[runner.serve.remote(state)] = runner, version

    def next_batch(self) -> list[Any]:
        if self._tally.advance_if_due():
            self._state = {"rl_module": self._learner.get_state(), "weights_seq_no": self._tally.version}
        batch = []
        for _ in range(self._workers):
            [ref], _ = ray.wait(list(self._in_flight))
            runner, version = self._in_flight.pop(ref)
            self._request(runner)
            episodes, _ = ray.get(ref)
            self._tally.take(sum(map(len, episodes)), version)
            batch += episodes
        return batch

    def totals(self) -> Totals:
        return self._tally.totals()

    def close(self) -> None:
        ray.shutdown()
