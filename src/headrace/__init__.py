"""Headrace carries experience from many environment workers to one learner.

Names load on first use, so `import headrace` brings in neither Ray nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from headrace.aggregator.simple import SimpleAggregator
    from headrace.aggregator.task_pool import TaskPool
    from headrace.aggregator.tree import TreeAggregator
    from headrace.core.batch import SampleBatch
    from headrace.core.errors import (
        BatchError,
        HeadraceError,
        ResourceError,
        SampleTimeoutError,
        StorageError,
        WorkerError,
    )
    from headrace.core.interfaces import Aggregator, Policy, PolicyOutput, Worker
    from headrace.core.multi_agent import MultiAgentBatch
    from headrace.learn.tensors import to_torch
    from headrace.learn.vtrace import next_values, vtrace
    from headrace.policies.building import create_policy_for_framework
    from headrace.policies.calling import validate_policy_id
    from headrace.policies.local_inference import local_policy_inference
    from headrace.policies.mlp import MLPPolicy
    from headrace.policies.random_policy import RandomPolicy
    from headrace.policies.spec import PolicySpec
    from headrace.policies.storage.checkpoint import (
        load_policies_from_checkpoint,
        parse_policy_specs_from_checkpoint,
        save_policies,
    )
    from headrace.policies.storage.policy_map import PolicyMap
    from headrace.policies.strategy import StrategySpec
    from headrace.policies.torch.policy import TorchPolicy
    from headrace.replay.offline.reader import read_recording
    from headrace.replay.offline.recorder import Recorder
    from headrace.stream import WorkerSet, sample_stream
    from headrace.workers.env_runner import EnvRunnerAdapter
    from headrace.workers.inference.frames import DataFrame
    from headrace.workers.inference.parameters import ParameterServer
    from headrace.workers.inference.server import RayInferenceWorkerSet
    from headrace.workers.rollout_worker import RolloutWorker

__all__ = [
    "Aggregator",
    "BatchError",
    "DataFrame",
    "EnvRunnerAdapter",
    "HeadraceError",
    "MLPPolicy",
    "MultiAgentBatch",
    "ParameterServer",
    "Policy",
    "PolicyMap",
    "PolicyOutput",
    "PolicySpec",
    "RandomPolicy",
    "RayInferenceWorkerSet",
    "Recorder",
    "ResourceError",
    "RolloutWorker",
    "SampleBatch",
    "SampleTimeoutError",
    "SimpleAggregator",
    "StorageError",
    "StrategySpec",
    "TaskPool",
    "TorchPolicy",
    "TreeAggregator",
    "Worker",
    "WorkerError",
    "WorkerSet",
    "create_policy_for_framework",
    "load_policies_from_checkpoint",
    "local_policy_inference",
    "next_values",
    "parse_policy_specs_from_checkpoint",
    "read_recording",
    "sample_stream",
    "save_policies",
    "to_torch",
    "validate_policy_id",
    "vtrace",
]

_HOMES = {
    "aggregator.simple": ("SimpleAggregator",),
    "aggregator.task_pool": ("TaskPool",),
    "aggregator.tree": ("TreeAggregator",),
    "core.batch": ("SampleBatch",),
    "core.errors": (
        "BatchError",
        "HeadraceError",
        "ResourceError",
        "SampleTimeoutError",
        "StorageError",
        "WorkerError",
    ),
    "core.multi_agent": ("MultiAgentBatch",),
    "core.interfaces": ("Aggregator", "Policy", "PolicyOutput", "Worker"),
    "learn.tensors": ("to_torch",),
    "learn.vtrace": ("next_values", "vtrace"),
    "replay.offline.reader": ("read_recording",),
    "replay.offline.recorder": ("Recorder",),
    "stream": ("WorkerSet", "sample_stream"),
    "workers.env_runner": ("EnvRunnerAdapter",),
    "workers.inference.frames": ("DataFrame",),
    "workers.inference.parameters": ("ParameterServer",),
    "workers.inference.server": ("RayInferenceWorkerSet",),
    "policies.storage.checkpoint": (
        "load_policies_from_checkpoint",
        "parse_policy_specs_from_checkpoint",
        "save_policies",
    ),
    "policies.building": ("create_policy_for_framework",),
    "policies.calling": ("validate_policy_id",),
    "policies.local_inference": ("local_policy_inference",),
    "policies.mlp": ("MLPPolicy",),
    "policies.storage.policy_map": ("PolicyMap",),
    "policies.random_policy": ("RandomPolicy",),
    "policies.spec": ("PolicySpec",),
    "policies.strategy": ("StrategySpec",),
    "policies.torch.policy": ("TorchPolicy",),
    "workers.rollout_worker": ("RolloutWorker",),
}


def __dir__() -> list[str]:
    return [*__all__, "connectors", "testing"]


def _load(name: str) -> Any:
    if name in ("connectors", "testing"):
        return importlib.import_module(f"headrace.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"headrace.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker would accept any misspelt name.
    __getattr__ = _load
