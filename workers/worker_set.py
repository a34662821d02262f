"""A set of rollout workers that can grow, shrink and take on policies."""

import copy
import logging
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

from headrace.cluster.environment import import_ray
from headrace.core.checks import flag, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, OptionError
from headrace.core.interfaces import Actor, BatchT, FleetOwner
from headrace.core.interrupts import held
from headrace.core.lifetime import Lifetime
from headrace.policies.calling import validate_policy_id
from headrace.policies.spec import PolicyLike, PolicySpec
from headrace.workers.connector_sync import AllGather, gather_with_torch
from headrace.workers.env_access import Call, Setting, check_name
from headrace.workers.fleet import BaseFleet, InlineFleet
from headrace.workers.local_worker import LocalWorker
from headrace.workers.multi_agent.editor import LeagueEditor
from headrace.workers.multi_agent.policy_mapping import MappingFunction, PolicyMapping
from headrace.workers.plan import WorkerPlan

logger = logging.getLogger("headrace")


def _as_it_is_now(editor: LeagueEditor, mapping_fn: MappingFunction | None) -> PolicyMapping:
    return PolicyMapping(editor.league.mapping.mapping_fn if mapping_fn is None else mapping_fn)


class BaseWorkerSet(Closing, FleetOwner[BatchT]):
    """`headrace.WorkerSet`, less its keywords, which include those of a recorder."""

    def __init__(self, plan: WorkerPlan) -> None:
        self.num_envs_per_worker = plan.env_info.num_envs
        self.rollout_fragment_length = plan.worker.rollout_fragment_length
        self._closed = False
        self._fleet: BaseFleet
        with ExitStack() as cleanup:
            self._local: LocalWorker[BatchT] = cleanup.enter_context(closing(LocalWorker(plan)))
            workers = cleanup.enter_context(ExitStack())
            if plan.num_workers:
                import_ray()  # With num_workers=0, Ray is never imported.
                from headrace.workers.actor_fleet import ActorFleet

                self._fleet = workers.enter_context(ActorFleet(plan, self._local))
            else:
                self._fleet = workers.enter_context(InlineFleet(plan, self._local))
            workers.callback(self._fleet.stop_evaluating)
            self._lifetime = Lifetime("WorkerSet", cleanup.pop_all().close)
        # The local worker is left open, since the caller may still hold it.
        self._lifetime.watch(self, workers.close, in_thread=plan.num_workers > 0)
        self._is_alone = plan.settings.place()[1] == 1

    @classmethod
    def from_plan(cls, plan: WorkerPlan) -> Self:
        """For `sample_stream`, which holds its own options against the plan before anything runs."""
        workers = cls.__new__(cls)
        BaseWorkerSet.__init__(workers, plan)
        return workers

    def as_fleet(self) -> BaseFleet:
        """For an aggregator."""
        self._check_open()
        return self._fleet

    def local_worker(self) -> LocalWorker[BatchT]:
        """The source of the weights. Its `sample()` evaluates them in this process."""
        return self._local

    def remote_workers(self) -> list[Actor]:
        """The actors as they are now: one that was replaced is gone from the list."""
        self._lifetime.check_process()
        self._lifetime.stop_watching()  # From now on they may be in use without this object.
        return self._fleet.members()

    def inference_servers(self) -> list[Actor]:
        """With central inference, the servers' actors."""
        self._lifetime.check_process()
        return self._local.central_inference.servers() if self._local.central_inference else []

    def resize(self, num_workers: int) -> None:
        """Adds workers, or stops the newest. An aggregator that reads from this set follows at once."""
        self.as_fleet().resize(whole_number("num_workers", num_workers))

    def call(self, name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Calls a method of every env, between two fragments, and lists the results in the order of worker and env.

        It sees through wrappers, and a native vector env counts as one. An env's exception is raised here, and the
        stream goes on. After the aggregator's `sample_timeout_s` it raises SampleTimeoutError.
        """
        check_name(name)
        return self.as_fleet().ask_envs(Call(name, args, kwargs))

    def get_attr(self, name: str) -> list[Any]:
        """As `call`, and as in Gymnasium an attribute that is callable is called."""
        return self.call(name)

    def set_attr(self, name: str, value: object) -> None:
        """Gives every env a copy of `value`, or its own entry of a list or tuple. Otherwise it is like `call`.

        Every later worker gets it too, before its first reset. Rows that are already on their way do not change.
        """
        check_name(name)
        fleet = self.as_fleet()
        if not all(fleet.ask_envs(Setting(name, copy.deepcopy(value), max(len(fleet.members()), 1)))):
            logger.warning("set_attr made the attribute %r, which the env did not have. Is it misspelt?", name)

    def add_policy(
        self,
        policy_id: str,
        policy: PolicyLike,
        *,
        train: bool = False,
        policy_mapping_fn: MappingFunction | None = None,
    ) -> None:
        """Gives every worker one more policy: by default a frozen snapshot of `policy` as it is now.

        The mapping function goes with it, so a StrategySpec that it returns may have grown to include the policy.
        """
        validate_policy_id(policy_id)
        editor, train = self._editor("add_policy"), flag("train", train)

        def checked_mapping() -> PolicyMapping:
            editor.league.check(mapping := _as_it_is_now(editor, policy_mapping_fn), policy_id)
            return mapping

        self._fleet.change_league(checked_mapping, partial(editor.add, policy_id, policy, train))

    def remove_policy(self, policy_id: str, *, policy_mapping_fn: MappingFunction | None = None) -> None:
        """Takes a policy out of the league, frees its memory and its file, and frees its id.

        The mapping function goes with it, and must no longer name it. Episodes under way are played to their end, and
        their results are complete. But no later batch holds a row of the policy, fresh or replayed, nor a team that
        has one. Those that were on their way count as dropped.
        """
        editor = self._editor("remove_policy")

        def checked_mapping() -> PolicyMapping:
            editor.check_removable(policy_id, mapping := _as_it_is_now(editor, policy_mapping_fn))
            return mapping

        self._fleet.change_league(checked_mapping, lambda mapping: editor.remove(policy_id), [policy_id])

    def set_policies_to_train(self, policy_ids: Collection[str]) -> None:
        """From now on exactly these policies get broadcasts. The others are frozen as they are now.

        The weights of one that is unfrozen come from the object that was trained before, else from the instance that
        was given for it and for no other policy, else from the league's own copy. `local_worker().get_policy` gives it.
        With `deliver_frozen=False`, the rows of a policy that is frozen leave the stream as at `remove_policy`.
        """
        editor = self._editor("set_policies_to_train")
        with self._fleet.lock:
            changing = editor.changing_sides(policy_ids)
        self._fleet.change_league(lambda: None, lambda mapping: editor.set_trained(policy_ids), changing)

    def set_policy_mapping_fn(self, policy_mapping_fn: MappingFunction) -> None:
        """Decides who plays in the episodes that begin from now on."""
        editor, mapping = self._editor("set_policy_mapping_fn"), PolicyMapping(policy_mapping_fn)

        def checked_mapping() -> PolicyMapping:
            editor.league.check(mapping)
            return mapping

        self._fleet.change_league(checked_mapping)

    def save_policies(self, path: str | os.PathLike[str], *, specs: Mapping[str, PolicySpec] | None = None) -> None:
        """Writes the whole league as it is now, as `headrace.save_policies` would: trained policies and frozen ones.

        `specs` is for policies that don't know their own. That of a policy also serves for the snapshots taken of it.
        """
        editor = self._editor("save_policies")
        with self._fleet.lock:
            editor.save(path, {} if specs is None else specs)

    def sync_connectors(self, all_gather: AllGather | None = None) -> None:
        """Gives the connectors of all ranks the same statistics, from the steps of them all.

        Every rank must call it at the same point of its loop, as it does its all-reduce of gradients. It makes exactly
        one collective call, and no other method makes any. `all_gather(x)` returns the list of all ranks' `x`. By
        default it is that of `torch.distributed`; with one learner, nothing is then done.
        """
        self._check_open()
        if all_gather is None and self._is_alone:
            return
        sync = self._local.connector_sync
        offers = (all_gather or gather_with_torch)(sync.offer())
        with held:
            sync.adopt(offers)

    def _editor(self, caller: str) -> LeagueEditor:
        self._check_open()
        if self._local.editor is None:
            raise OptionError(f"{caller} is for PettingZoo envs. This env has one agent.")
        return self._local.editor

    def _check_open(self) -> None:
        self._lifetime.check_process()
        if self._closed:
            raise ClosedError("This WorkerSet is closed.")

    def close(self) -> None:
        """Stops the workers, and Ray if this set started it."""
        self._closed = True
        self._lifetime.close()
