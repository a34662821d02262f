"""Steps that run before and after a policy. List them in its config, under "connectors"."""

from headrace.workers.policies.action_connectors import ClipActions, RescaleActions
from headrace.workers.policies.observation_connectors import (
    FlattenObservations,
    NormalizeObservations,
    PreviousActionAndReward,
    StackFrames,
)
from headrace.workers.policies.pipeline import ActionConnector, ObservationConnector

__all__ = [
    "ActionConnector",
    "ClipActions",
    "FlattenObservations",
    "NormalizeObservations",
    "ObservationConnector",
    "PreviousActionAndReward",
    "RescaleActions",
    "StackFrames",
]
