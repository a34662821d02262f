"""How a league learns of changes, and that its work does not grow with its size."""

import copy
import pickle
import sys
import threading
from collections import Counter
from types import SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np
import pytest
import ray
import torch
from gymnasium.spaces import Discrete

import headrace
from headrace import OptionError, StrategySpec, TorchPolicy
from headrace.policies import strategy
from headrace.policies.policy_spaces import PolicySpaces
from headrace.testing import CountingPolicy
from headrace.workers.league.checked_mapping import CheckedMapping
from tests.support import read_until
from tests.workers.multi_agent.support import actions_by_policy, against, constant, mlp
from tests.workers.multi_agent.test_league_life import both, league, settles_on


class Link:
    """A learner's mapping, and a remote worker that gets each new one."""

    def __init__(self, function, policy_ids=("rock", "paper", "new")):
        self.function = function
        self.policies = dict.fromkeys(policy_ids, SimpleNamespace(made_for=PolicySpaces()))
        self.learners = self.received = None
        self.send()

    def send(self):
        """Returns the bytes that it took."""
        mapping = CheckedMapping(self.function, {"red": (Discrete(4), Discrete(3))}, is_remote=True)
        mapping.check(self.policies, self.learners)
        self.learners = mapping
        message = pickle.dumps(mapping.packed)
        self.received = pickle.loads(message).completed_from(self.received)
        self.workers = self.received.unpack(np.random.default_rng(0))
        return len(message)


IN_PLACE = {
    "add": (lambda pool: pool.add("new"), ["rock", "paper", "new"]),
    "remove": (lambda pool: pool.remove("rock"), ["paper"]),
    "assign": (lambda pool: setattr(pool, "policy_ids", ("new",)), ["new"]),
    "append": (lambda pool: pool.policy_ids.append("new"), ["rock", "paper", "new"]),
    "extend": (lambda pool: pool.policy_ids.extend(["new"]), ["rock", "paper", "new"]),
    "+=": (lambda pool: pool.policy_ids.__iadd__(["new"]), ["rock", "paper", "new"]),
    "insert": (lambda pool: pool.policy_ids.insert(0, "new"), ["new", "rock", "paper"]),
    "item": (lambda pool: pool.policy_ids.__setitem__(0, "new"), ["new", "paper"]),
    "del": (lambda pool: (pool.policy_ids.__delitem__(0), pool.add("new")), ["paper", "new"]),
    "pop": (lambda pool: (pool.policy_ids.pop(), pool.add("new")), ["rock", "new"]),
    "list's remove": (lambda pool: (pool.policy_ids.remove("rock"), pool.add("new")), ["paper", "new"]),
    "clear": (lambda pool: (pool.policy_ids.clear(), pool.policy_ids.extend(["new", "rock"])), ["new", "rock"]),
    "sort": (lambda pool: pool.policy_ids.sort(), ["paper", "rock"]),
    "reverse": (lambda pool: pool.policy_ids.reverse(), ["paper", "rock"]),
}


@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_strategy_reports_each_change_to_its_members(kind):
    change, expected = IN_PLACE[kind]
    pool = both()
    link = Link(lambda agent: pool)
    assert not link.learners.has_changed()
    change(pool)
    assert link.learners.has_changed()
    link.send()
    assert link.workers.mapped("red", 0).policy_ids == expected
    assert not link.learners.has_changed()


def test_probabilities_that_are_changed_item_by_item_are_drawn_on_both_sides():
    pool = StrategySpec("pool", ["rock", "paper"], [1, 0])
    link = Link(lambda agent: pool)
    assert pool.sample() == "rock"
    pool.probabilities[:] = [0, 1]
    assert link.learners.has_changed()
    link.send()
    assert pool.sample() == link.workers.mapped("red", 0).sample() == "paper"


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_copies_of_a_strategy_grow_apart(make_copy):
    pools = {"red": StrategySpec("pool", ["rock"])}
    pools["blue"] = make_copy(pools["red"])
    link = Link(pools.get)
    pools["red"].add("paper")
    pools["blue"].add("new")
    link.send()
    assert [link.workers.mapped(agent, 0).policy_ids for agent in pools] == [["rock", "paper"], ["rock", "new"]]


def test_a_strategy_is_followed_however_far_in_it_lies():
    pool = both()
    nested = {"pool": pool}
    for _ in range(20):
        nested = [nested]
    entries = [*([number] for number in range(30_000)), nested]
    link = Link(lambda agent: "rock" if entries else None)
    entries.append([])
    assert not link.learners.has_changed()
    pool.set_probabilities([1, 0])
    assert link.learners.has_changed()


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.pools.reverse(),
        lambda state: state.pools.append(both()),
        lambda state: state.seats["red"].update(pool=state.pools[1]),
    ],
    ids=["swapped", "appended", "chosen further down"],
)
def test_strategies_that_change_places_count_as_a_change(change):
    pools = [both(), both()]
    state = SimpleNamespace(pools=pools, seats={"red": {"pool": pools[0]}})
    link = Link(lambda agent: state.seats[agent]["pool"] if agent in state.seats else state.pools[-1])
    assert not link.learners.has_changed()
    change(state)
    assert link.learners.has_changed()


class Large:
    """It counts how often it is pickled."""

    num_pickled = 0

    def __init__(self):
        self.history = bytes(100_000)
        self.pools = [both(), both()]

    def __getstate__(self):
        Large.num_pickled += 1
        return vars(self)

    def __call__(self, agent):
        return self.pools[0]


def test_a_switch_of_strategies_counts_at_once_in_a_large_function():
    function = Large()
    link = Link(function)
    assert not any(link.learners.has_changed() for _ in range(3))
    function.pools.reverse()
    assert link.learners.has_changed()
    link.send()
    function.pools[0] = both()
    assert link.learners.has_changed()


def test_a_switch_of_strategies_counts_at_once_inside_a_long_list():
    pools = [both(), both()]
    seats = [*range(5000), {"pool": pools[0]}]
    link = Link(lambda agent: seats[-1]["pool"])
    assert not any(link.learners.has_changed() for _ in range(3))
    seats[-1]["pool"] = pools[1]
    assert link.learners.has_changed()


def test_a_long_history_is_not_read_again_to_look_for_a_switch():
    def lines_with(size):
        state = SimpleNamespace(pool=both(), spare=both(), history=[[number] for number in range(size)])
        link = Link(lambda agent: state.pool)
        assert not any(link.learners.has_changed() for _ in range(3))
        state.history.append([])
        lines = lines_run(link.learners.has_changed)
        state.history.append(both())
        assert link.learners.has_changed()
        return lines

    assert lines_with(10_000) < lines_with(1000) + 1000


def test_a_change_is_not_lost_if_another_thread_looks_while_it_is_made():
    pool = both()
    link = Link(lambda agent: pool)

    def new_members():
        link.learners.has_changed()
        yield "new"

    pool.policy_ids.extend(new_members())
    assert link.learners.has_changed()


def test_a_function_is_not_pickled_again_while_there_is_no_other_strategy_to_switch_to(monkeypatch):
    monkeypatch.setattr(strategy, "_alive", WeakValueDictionary())
    function = Large()
    function.pools.pop()
    link = Link(function)
    del link.workers  # Its copy of the strategy would be in another process.
    Large.num_pickled = 0
    assert not any(link.learners.has_changed() for _ in range(100))
    assert Large.num_pickled == 0
    function.pools[0] = both()
    assert link.learners.has_changed()


def test_a_function_that_can_no_longer_be_pickled_gets_one_warning_and_a_change_is_refused(caplog):
    state = SimpleNamespace(pool=both(), spare=both())
    link = Link(lambda agent: state.pool)
    state.lock = threading.Lock()
    assert not any(link.learners.has_changed() for _ in range(5))
    assert ["can no longer be pickled" in message for message in caplog.messages] == [True]
    state.pool.add("new")
    assert link.learners.has_changed()
    with pytest.raises(TypeError, match="cannot be pickled for the workers"):
        link.send()


def test_a_worker_refuses_a_missing_member_that_the_learner_did_not_announce():
    link = Link(lambda agent: "rock")
    with pytest.raises(OptionError, match=r"strategy 'pool' with the members \['typo'\]"):
        link.workers.draw("red", StrategySpec("pool", ["typo"]), link.policies, np.random.default_rng(0))


def test_without_workers_a_new_strategy_is_followed_in_a_function_that_cannot_be_pickled(caplog):
    state = SimpleNamespace(pool=StrategySpec("pool", ["rock"]), lock=threading.Lock())
    with league(None, policy_mapping_fn=lambda agent: against(state.pool)(agent)) as stream:
        assert actions_by_policy(stream) == {"main": {2}, "rock": {0}}
        state.pool = StrategySpec("another", ["paper", "new"])
        settles_on(stream, {"main": {2}, "paper": {1}}, batches=20)
        assert ["does not draw ['new']" in message for message in caplog.messages] == [True]
        stream.workers.add_policy("new", constant(0))
        assert "new" in actions_by_policy(stream, 20)


def test_members_that_wait_leave_the_ratios_of_the_others_as_they_are():
    pool = StrategySpec("pool", ["rock", "missing", "paper"], [0.1, 0.6, 0.3])
    mapping = CheckedMapping(None, {}, is_remote=False)
    random = np.random.default_rng(0)
    draws = Counter(mapping.draw("red", pool, {"rock", "paper"}, random) for _ in range(2000))
    assert draws.keys() == {"rock", "paper"}
    assert draws["rock"] / 2000 == pytest.approx(0.25, abs=0.03)


@pytest.mark.slow
def test_a_replacement_gets_the_whole_of_a_strategy_that_was_sent_member_by_member(ray_cluster):
    pool = StrategySpec("pool", ["rock"])
    with league(pool, num_workers=1) as stream:
        pool.add("first")
        stream.workers.add_policy("first", constant(1))
        ray.kill(stream.workers.remote_workers()[0])
        read_until(stream, lambda got: stream.stats()["num_worker_restarts"])
        pool.add("second")
        stream.workers.add_policy("second", constant(2))
        settles_on(stream, {"main": {2}, "rock": {0}, "first": {1}, "second": {2}}, batches=20)
        assert stream.stats()["num_worker_restarts"] == 1


class Counted(CountingPolicy):
    """It counts how often the weights of a frozen one are read."""

    num_reads = 0

    def get_weights(self):
        Counted.num_reads += 1
        return super().get_weights()


def test_batches_read_no_frozen_policy_that_the_user_has_not_in_hand():
    with league(both(), policies={"main": constant(2), "rock": Counted, "paper": Counted}) as stream:
        stream.workers.local_worker().set_weights({"rock": {"action": 1}})
        settles_on(stream, {"main": {2}, "rock": {1}, "paper": {0}}, batches=10)
        Counted.num_reads = 0
        actions_by_policy(stream, 10)
        assert Counted.num_reads == 0


def test_batches_read_a_frozen_policy_only_after_it_was_used_and_never_its_original():
    with league("rock", policies={"main": constant(2), "rock": Counted()}) as stream:
        kept = stream.workers.local_worker().get_policy("rock")
        for _ in range(2):
            Counted.num_reads = 0
            actions_by_policy(stream, 10)
            assert Counted.num_reads == 1
            assert kept.action == 0


class Mover(torch.nn.Module):
    def __init__(self, move=0):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 3))
        self.layers[0].bias.data = 50 * torch.eye(3)[move]
        self.layers[0].weight.data.zero_()

    def forward(self, obs):
        return self.layers(torch.zeros(len(obs), 1))


def mover(move):
    config = {"module_class": Mover, "module_kwargs": {"move": move}}
    return TorchPolicy(Discrete(4), Discrete(3), config)


class Final(CountingPolicy):
    def __init_subclass__(cls):
        raise ValueError("No subclasses.")


def final(move):
    return Final(config={"action": move})


def overwrite_parameters(module, move):
    for parameter, new in zip(module.parameters(), Mover(move).parameters(), strict=True):
        parameter.data.copy_(new)


LATER_CHANGES = {
    "set_weights": (mlp, None, lambda kept, move: kept.set_weights(mlp(move).get_weights())),
    "an attribute": (constant, None, lambda kept, move: setattr(kept, "action", move)),
    "a class without subclasses": (final, None, lambda kept, move: kept.set_weights({"action": move})),
    "load_state_dict": (mover, None, lambda kept, move: kept.module.load_state_dict(Mover(move).state_dict())),
    "only the module is kept": (mover, lambda policy: policy.module, overwrite_parameters),
    "only a layer is kept": (mover, lambda policy: policy.module.layers[0], overwrite_parameters),
}


@pytest.mark.parametrize("kind", LATER_CHANGES)
def test_each_change_through_a_kept_reference_comes_with_the_next_batch(kind):
    make, part_of, change = LATER_CHANGES[kind]
    with league("rock", make) as stream:
        kept = stream.workers.local_worker().get_policy("rock")
        kept = part_of(kept) if part_of else kept
        for move in (1, 2):
            actions_by_policy(stream, 3)
            change(kept, move)
            assert set(stream.next_batch()["rock"]["actions"]) == {move}


def test_a_kept_policy_is_copied_saved_and_left_behind_as_an_object_of_its_own_class(tmp_path):
    with league("rock", mover) as stream:
        local = stream.workers.local_worker()
        kept = local.get_policy("rock")
        uses = [
            lambda: local.get_policy("rock"),
            lambda: copy.deepcopy(kept),
            lambda: pickle.loads(pickle.dumps(kept)),
            lambda: stream.workers.add_policy("copy", kept) or local.get_policy("copy"),
            lambda: stream.workers.save_policies(tmp_path) or load(tmp_path)["rock"],
            lambda: stream.close() or kept,
        ]
        for use in uses:
            stream.next_batch()
            policy = use()
            assert (type(policy), type(policy.module)) == (TorchPolicy, Mover)
            assert type(policy.module.layers[0]) is torch.nn.Linear


def test_a_subclass_of_a_kept_policys_type_works():
    with league("rock") as stream:
        kept = stream.workers.local_worker().get_policy("rock")
        stream.next_batch()

        class Variant(type(kept)):
            pass

        assert Variant(config={"action": 2}).action == 2


def load(path):
    return headrace.load_policies_from_checkpoint(path, policy_classes=[Mover])


def test_a_change_to_the_object_that_a_factory_returned_reaches_the_workers():
    rock = constant(0)
    with league("rock", policies={"main": constant(2), "rock": lambda *spaces_and_config: rock}) as stream:
        assert actions_by_policy(stream)["rock"] == {0}
        rock.action = 1
        assert actions_by_policy(stream)["rock"] == {1}


def test_a_change_through_a_kept_reference_is_not_lost_by_unfreezing_at_once():
    given = {key: mlp(0) for key in ("main", "rock")}
    with league("rock", policies=given, broadcast_interval=1) as stream:
        kept = stream.workers.local_worker().get_policy("rock")
        stream.workers.set_policies_to_train(["main"])
        stream.workers.local_worker().get_policy("rock")
        stream.workers.set_policies_to_train(["main"])
        kept.set_weights(mlp(1).get_weights())
        stream.workers.set_policies_to_train(["main", "rock"])
        assert actions_by_policy(stream)["rock"] == {1}


def lines_run(action):
    """Lines of Python in this thread. Each pass of a loop or comprehension counts."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return count


def work_among(size):
    """The fewest lines of several tries, since the garbage collector and a full buffer add some to a few."""
    ids = [f"old-{number}" for number in range(size)]
    pool = StrategySpec("pool", ids)
    main = constant(2)
    options = {"policy": CountingPolicy, "policies": {"main": CountingPolicy, **dict.fromkeys(ids)}}
    with league(pool, policy_map_capacity=1, **options) as stream:

        def add():
            policy_id = f"new-{len(pool.policy_ids)}"
            pool.add(policy_id)
            stream.workers.add_policy(policy_id, main)

        actions = {"add_policy": add, "broadcast": stream.broadcast_new_weights}
        actions["batches"] = lambda: [stream.next_batch() for _ in range(4)]
        return {name: min(lines_run(action) for _ in range(4)) for name, action in actions.items()}


def test_adding_broadcasting_and_sampling_take_no_more_work_in_a_large_league():
    small = work_among(50)
    large = work_among(1000)
    # Any loop over the policies adds at least a line for each. Which opponents are drawn makes a smaller difference.
    assert {name: large[name] - small[name] for name in small if large[name] - small[name] >= 1000 - 50} == {}


def test_a_new_member_takes_the_same_work_and_bytes_to_send_from_a_large_strategy():
    def cost_among(size):
        ids = [f"old-{number}" for number in range(size)]
        pool = StrategySpec("pool", ids)
        link = Link(lambda agent: pool, [*ids, "new"])
        pool.add("new")
        sizes = []
        lines = lines_run(lambda: sizes.append(link.send()))
        assert link.workers.mapped("red", 0).policy_ids == [*ids, "new"]
        return lines, sizes[0]

    assert cost_among(10_000) == pytest.approx(cost_among(10), abs=50)
