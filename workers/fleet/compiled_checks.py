"""Checks that a compiled policy acts as the learner's module does, on the observations of the delivered batches."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import OptionError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Batch, Policy
from headrace.policies.cloning import as_torch_policy

if TYPE_CHECKING:
    from headrace.policies.torch.compiling.compiler import CompiledCheck

_FIRST_BATCHES = 8
_SHARE_OF_TIME = 0.02


@dataclass
class _CheckedPolicy:
    policy: Policy
    check: "CompiledCheck | None"
    batches: int = 0
    due_at: float = 0.0


class CompiledChecks:
    """Checks each policy's first batches, and after that as many as fit into a small share of the learner's time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._watched: dict[str, _CheckedPolicy] = {}
        self._refusal: OptionError | None = None

    def check(self, policies: Mapping[str, Policy], batch: Batch) -> None:
        """Raises an `OptionError` if a compiled policy would act on a row of `batch` otherwise than its module."""
        if self._refusal is not None:  # Later batches come from the same graph.
            raise self._refusal
        self._watched = {key: self._watching(key, policy) for key, policy in policies.items()}
        for policy_id, watched in self._watched.items():
            if watched.check is None or (watched.batches >= _FIRST_BATCHES and self._clock() < watched.due_at):
                continue
            parts = {DEFAULT_POLICY_ID: batch} if isinstance(batch, SampleBatch) else batch
            if policy_id not in parts:
                continue
            began = self._clock()
            try:
                watched.check.check(parts[policy_id])
            except OptionError as error:
                self._refusal = error
                raise
            watched.batches += 1
            watched.due_at = began + (self._clock() - began) / _SHARE_OF_TIME

    def _watching(self, policy_id: str, policy: Policy) -> _CheckedPolicy:
        known = self._watched.get(policy_id)
        if known is not None and known.policy is policy:
            return known
        torch_policy = as_torch_policy(policy)
        return _CheckedPolicy(policy, torch_policy.compiled_check() if torch_policy else None)
