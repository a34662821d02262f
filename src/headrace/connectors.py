"""Steps that run before and after a policy. List them in its config, under "connectors"."""

from headrace.policies.connectors.actions import ClipActions, RescaleActions
from headrace.policies.connectors.chain import ActionConnector, ObservationConnector
from headrace.policies.connectors.observations import (
    FlattenObservations,
    NormalizeObservations,
    PreviousActionAndReward,
    StackFrames,
)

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
