"""A set of rollout workers that can grow, shrink and take on policies."""

import copy
import itertools
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import Any, Self

from headrace.cluster.environment import import_ray
from headrace.core import limits
from headrace.core.checks import flag, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, HeadraceError, OptionError, SampleTimeoutError
from headrace.core.interfaces import Actor, BatchT, FleetOwner, FleetSpec
from headrace.core.process.interrupts import deferred_signals
from headrace.core.process.lifetime import Lifetime
from headrace.policies import building, cloning
from headrace.policies.calling import validate_policy_id
from headrace.policies.spec import PolicyLike, PolicySpec
from headrace.workers.envs.access import Call, Setting, Undo, check_name
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.fleet.connector_sync import AllGather, gather_with_torch
from headrace.workers.fleet.fleet import BaseFleet, InlineFleet
from headrace.workers.fleet.local_worker import LocalWorker
from headrace.workers.fleet.recipe import FleetPlan, check_total_envs
from headrace.workers.league.editor import LeagueEditor
from headrace.workers.league.policy_mapping import MappingFunction


def _passes_without_env(plan: FleetPlan, check_spec: Callable[[FleetSpec], None]) -> bool:
    """Whether the options pass their checks, as far as can be told before the env is made.

    A failure is not raised here, since the checks run again with the env. Only then is the verdict final: a vector env
    may fill replay slots that would be too small for one env.
    """
    config = plan.worker
    try:
        env_info = config.declared_env_info() or EnvInfo(config.num_envs or 1, spaces={})
        check_spec(plan.recipe_for(env_info).spec)
        if building.is_instance(config.policy):
            torch_policy = cloning.as_torch_policy(config.policy)
            if not (torch_policy and torch_policy.compiles):  # Of that, workers get only the exported graph.
                cloning.clone_factory(config.policy)
    except HeadraceError:
        return False
    return True


def _starting_ray(plan: FleetPlan, held_until: ExitStack) -> AbstractContextManager[None]:
    import_ray()
    from headrace.cluster.hold import starting_ray

    return starting_ray(plan.settings.address, plan.num_cpus, held_until)


def _fleet_class(num_workers: int) -> type[BaseFleet]:
    if not num_workers:
        return InlineFleet  # Ray is then never imported.
    import_ray()
    from headrace.workers.fleet.actor_fleet import ActorFleet

    return ActorFleet


class BaseWorkerSet(Closing, FleetOwner[BatchT]):
    """All of `headrace.WorkerSet` but its constructor, which builds a recorder and so lives above this package."""

    def __init__(self, plan: FleetPlan, check_spec: Callable[[FleetSpec], None] = lambda spec: None) -> None:
        self._closed = False
        self._setting_ids = itertools.count()
        self._fleet: BaseFleet
        with ExitStack() as early_hold, ExitStack() as cleanup:
            starts_ray_early = plan.num_workers and _passes_without_env(plan, check_spec)
            with _starting_ray(plan, early_hold) if starts_ray_early else nullcontext():
                recipe = plan.recipe_for(plan.worker.declared_env_info() or plan.probe_env())
                check_spec(recipe.spec)
                self._local: LocalWorker[BatchT] = cleanup.enter_context(closing(LocalWorker(recipe)))
                fleet_class = _fleet_class(plan.num_workers)
            workers = cleanup.enter_context(ExitStack())
            self._fleet = workers.enter_context(fleet_class(recipe, self._local))
            workers.callback(self._fleet.stop_evaluating)
            self._lifetime = Lifetime("WorkerSet", cleanup.pop_all().close)
        # The local worker is left open, since the caller may still hold it.
        self._lifetime.watch(self, workers.close, in_thread=recipe.num_workers > 0)
        self.num_envs_per_worker = recipe.env_info.num_envs
        self.rollout_fragment_length = recipe.worker.rollout_fragment_length
        self._place = recipe.settings.place
        """Asked anew each time, since `torch.distributed` may be initialised after the workers are made."""

    @classmethod
    def from_plan(cls, plan: FleetPlan, check_spec: Callable[[FleetSpec], None]) -> Self:
        """Internal: with `check_spec`, `sample_stream` checks its own options before any worker starts."""
        workers = cls.__new__(cls)
        BaseWorkerSet.__init__(workers, plan, check_spec)
        return workers

    def as_fleet(self) -> BaseFleet:
        """Internal: the workers as an aggregator sees them."""
        self._check_open()
        return self._fleet

    def local_worker(self) -> LocalWorker[BatchT]:
        """The learner's side of the set, which holds the policies whose weights are broadcast. It steps no env.

        - `policy` is a single-agent env's policy: the instance that was given, or the one made from the class.
        - `policy_ids` and `get_policy(policy_id)` give the policies of a league, frozen ones too.
        - `get_weights()` and `set_weights(weights)` read and write their weights, by policy id for a PettingZoo env.
        - `sample(...)` takes the arguments of `RolloutWorker.sample`, and plays the current weights on envs of its own
          in this process. Nothing of that reaches the stream. They have the first worker's `set_attr` values.

        Its methods raise `ClosedError` once the set is closed.
        """
        return self._local

    def remote_workers(self) -> list[Actor]:
        """The workers' Ray actors, in the order of their indices. It is empty with `num_workers=0`, or once closed.

        A replacement takes the place of a worker that failed, so ask again instead of keeping the list. After this
        call, a set that is dropped without `close()` keeps its actors until the program ends.
        """
        self._lifetime.check_process()
        self._lifetime.stop_watching()  # From now on the actors may be in use without this WorkerSet.
        return [member.actor for member in self._fleet.members()]

    def inference_servers(self) -> list[Actor]:
        """The inference servers' Ray actors as they are now. It is empty with local inference, or once closed.

        Each is a `RayInferenceWorkerSet`, so `stats.remote()` and `save.remote(path)` work on it.
        """
        self._lifetime.check_process()
        central = self._local.central_inference
        return central.servers() if central and not self._closed else []

    def resize(self, num_workers: int) -> None:
        """Starts more workers, or stops those with the highest indices. An aggregator that reads this set follows.

        It waits for the stopped workers to close, but not for new ones to start.

        Args:
            num_workers: How many there are to be, at least 1.

        Raises:
            OptionError: The set was made with `num_workers=0`, or there would be too many workers or envs.
            ResourceError: The cluster has no room for the new workers, and `wait_for_resources` is off.
        """
        fleet = self.as_fleet()
        num_workers = whole_number("num_workers", num_workers, maximum=limits.ACTORS)
        check_total_envs(num_workers, self.num_envs_per_worker)
        fleet.resize(num_workers)

    def call(self, name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Calls a method of every env, between two fragments.

        It sees through wrappers. A native vector env counts as one env, and so does a vector wrapper for an attribute
        that only it has. An env's exception is raised here, and the stream goes on. A worker that starts later does not
        get the call. With `env_stepping`, each env is called where it lives, once its step is over.

        Args:
            name: The method, other than `reset`, `step` and `close`. An attribute that is not callable is returned.
            *args: Each env gets its own copy of them.
            **kwargs: The same, for keywords.

        Returns:
            A copy of each env's result, in the order of worker and then of env.

        Raises:
            SampleTimeoutError: A worker gave no answer within the aggregator's `sample_timeout_s`.
            WorkerError: A worker is dead, and no aggregator is running that would replace it.
        """
        check_name(name)
        return self.as_fleet().ask_envs(Call(name, args, kwargs))

    def get_attr(self, name: str) -> list[Any]:
        """Reads an attribute of every env. It is `call(name)`, so as in Gymnasium a callable one is called."""
        return self.call(name)

    def set_attr(self, name: str, value: object, *, create: bool = False) -> None:
        """Sets an attribute of every env, between two fragments. It finds the envs, and fails, as `call` does.

        Every later worker gets the setting too, before its first reset, and so do evaluation and a resumed stream. Rows
        that are already on their way do not change.

        If an env refuses its value, the others get their earlier values back before its exception is raised, though a
        worker may have sampled in between. Where that fails, as it does in an `AsyncVectorEnv`, the exception has a
        note that says so. After a `SampleTimeoutError` the setting stands, and reaches the slow worker later.

        Args:
            name: The attribute.
            value: Each env gets a copy of it. A list or tuple holds one value for each env, in the order of `call`'s
                results; workers that are added later take those values in turn.
            create: Whether an env that lacks the attribute gets it. By default the name is taken to be misspelt.

        Raises:
            OptionError: An env has no such attribute, or a list or tuple does not have one value for each env.
        """
        check_name(name)
        fleet = self.as_fleet()
        num_workers = max(len(fleet.members()), 1)
        setting_id = next(self._setting_ids)
        setting = Setting(name, copy.deepcopy(value), num_workers, setting_id, create=flag("create", create))
        try:
            fleet.ask_envs(setting)
        except SampleTimeoutError:
            raise  # The setting stands, since the slow worker will still get it.
        except Exception as refusal:
            try:
                fleet.ask_envs(Undo(name, setting_id))
            except Exception as error:
                refusal.add_note(f"Some envs may have kept the new {name!r}, since setting it back failed: {error!r}")
            raise

    def add_policy(
        self,
        policy_id: str,
        policy: PolicyLike,
        *,
        train: bool = False,
        policy_mapping_fn: MappingFunction | None = None,
    ) -> None:
        """Adds a policy to the league of a PettingZoo env, on the learner and on every worker.

        Args:
            policy_id: An id that no policy of the league has.
            policy: An instance, class, factory or `PolicySpec`.
            train: Whether its weights are broadcast. If so, an instance is their source. By default the league keeps a
                frozen copy of `policy` as it is now.
            policy_mapping_fn: Replaces the mapping in the same step. Without it the present function is sent again, so
                a `StrategySpec` that it returns may have grown to include the policy.

        Raises:
            OptionError: The env has one agent, the id is taken, or the mapping names a policy that is missing or that
                does not fit its agent's spaces.
        """
        validate_policy_id(policy_id)
        editor = self._editor("add_policy")
        train = flag("train", train)
        checked_mapping = partial(editor.resent_mapping, policy_mapping_fn, coming=policy_id)
        self._fleet.change_league(checked_mapping, partial(editor.add, policy_id, policy, train))

    def remove_policy(self, policy_id: str, *, policy_mapping_fn: MappingFunction | None = None) -> None:
        """Takes a policy out of the league, and frees its memory, its file and its id.

        Episodes under way are played to their end, and their results are complete. But no later batch holds a row of
        the policy, fresh or replayed, nor a team that has one. Rows that were on their way count as dropped.

        Args:
            policy_id: The policy, trained or frozen.
            policy_mapping_fn: Replaces the mapping in the same step. Without it the present function is sent again.

        Raises:
            OptionError: The env has one agent, there is no such policy, or the mapping still names it.
        """
        editor = self._editor("remove_policy")
        checked_mapping = partial(editor.mapping_without, policy_id, policy_mapping_fn)
        self._fleet.change_league(checked_mapping, lambda mapping: editor.remove(policy_id), [policy_id])

    def set_policies_to_train(self, policy_ids: Collection[str]) -> None:
        """From now on exactly these policies get broadcasts. The others are frozen as they are now.

        The weights of one that is unfrozen come from the object that was trained before, else from the instance that
        was given for it and for no other policy, else from the league's own copy. `local_worker().get_policy` gives it.
        If the frozen copy was changed, that object takes on its state, unless it has changed since.
        With `deliver_frozen=False`, the rows of a policy that is frozen leave the stream as at `remove_policy`.

        Raises:
            OptionError: The env has one agent, an id is unknown, or `deliver_frozen=False` and `policy_ids` is empty.
        """
        editor = self._editor("set_policies_to_train")
        with self._fleet.lock:
            changing = editor.to_freeze_or_unfreeze(policy_ids)
        self._fleet.change_league(lambda: None, lambda mapping: editor.set_trained(policy_ids), changing)

    def set_policy_mapping_fn(self, policy_mapping_fn: MappingFunction) -> None:
        """Decides who plays in the episodes that begin from now on.

        Args:
            policy_mapping_fn: Takes `(agent)` or `(agent, eps_id)`, and returns a policy id or a `StrategySpec`.

        Raises:
            OptionError: The env has one agent, or the function names a policy that is missing or that does not fit its
                agent's spaces.
        """
        editor = self._editor("set_policy_mapping_fn")
        self._fleet.change_league(partial(editor.checked_mapping, policy_mapping_fn))

    def save_policies(self, path: str | os.PathLike[str], *, specs: Mapping[str, PolicySpec] | None = None) -> None:
        """Writes the whole league as it is now, trained and frozen policies, for `load_policies_from_checkpoint`.

        Args:
            path: The checkpoint's folder. A checkpoint that is there stays whole until the new one is.
            specs: By policy id, for policies that don't know their own spec. That of a policy also serves for the
                snapshots that were taken of it.

        Raises:
            OptionError: The env has one agent. Use `headrace.save_policies` for its policy.
        """
        editor = self._editor("save_policies")
        with self._fleet.lock:
            editor.save(path, {} if specs is None else specs)

    def sync_connectors(self, all_gather: AllGather | None = None) -> None:
        """Gives the connectors of all ranks the same statistics, from the steps of them all.

        Every rank must call it at the same point of its loop, as it does its all-reduce of gradients. It makes exactly
        one collective call, and no other method makes any. Workers get the statistics with the next broadcast.

        Args:
            all_gather: Takes this rank's object, and returns the list of all ranks' objects. By default it is that of
                `torch.distributed`; with one learner, nothing is then done.

        Raises:
            OptionError: The ranks are not 0 to n - 1, they train different policies with connectors, or there is no
                `all_gather` and `torch.distributed` is not initialised.
        """
        self._check_open()
        if all_gather is None and self._place()[1] == 1:
            return
        sync = self._local.connector_sync
        offers = (all_gather or gather_with_torch)(sync.offer())
        with deferred_signals:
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
        """Closes the workers and their envs, finishes their recordings, and stops Ray if this set started it.

        Evaluations that are not done fail with `ClosedError`. A policy instance that you gave stays open. It may be
        called again.
        """
        self._closed = True
        self._lifetime.close()
