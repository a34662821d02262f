"""A mapping function reads in a worker what it read in the learner's process, wherever it was defined."""

import importlib
import pickle
from functools import partial

import numpy as np
import pytest
import ray

from headrace.workers.league.function_contents import contents_of
from headrace.workers.league.packed_mapping import PackedMapping
from headrace.workers.league.policy_mapping import PolicyMapping
from tests.support import read_until
from tests.workers.multi_agent import seating_in_a_module as seating
from tests.workers.multi_agent.test_league_life import league, settles_on

FUNCTIONS = {
    "plain": seating.plain,
    "helper": seating.helped,
    "partial": partial(seating.with_argument, seating.plain),
    "module": seating.through_the_module,
    "import": seating.importing,
    "decorated": seating.decorated,
    "default": seating.with_default,
    "method": seating.Seating().seat,
    "class attribute": seating.Seating.of_the_class,
    "inherited property": seating.Seating(),
    "beside a lock": seating.locking,
    "lambda with a helper": lambda agent: seating.plain(agent),
    "lambda with a module": lambda agent: seating.RIVAL,
}


@pytest.fixture(autouse=True)
def as_imported():
    yield
    seating.play_against("rock")


def sent_now(function):
    return pickle.dumps(PackedMapping.of(PolicyMapping(function), contents_of(function), {}))


def arrived(sent, seed=0):
    """This process stands for the worker."""
    return pickle.loads(sent).unpack(np.random.default_rng(seed))


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_copy_reads_what_the_function_read_when_it_was_sent(kind):
    seating.play_against("paper")
    sent = sent_now(FUNCTIONS[kind])
    seating.play_against("rock")
    assert FUNCTIONS[kind]("player_1") == "rock"
    assert arrived(sent).mapped("player_1", 0) == "paper"


@pytest.mark.parametrize("function", [seating.drawing, partial(lambda rng, agent: rng.random(), seating.DICE)])
def test_workers_do_not_share_the_draws_of_a_mappings_generator(function):
    sent = sent_now(function)
    first, second, again = (arrived(sent, seed).mapped("player_1", 0) for seed in (1, 2, 1))
    assert first == again != second


def test_a_strategy_in_an_installed_package_is_sent_along(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_pools.py").write_text("import headrace\nPOOLS = [headrace.StrategySpec('pool', ['rock'])]\n")
    monkeypatch.syspath_prepend(folder)
    module = importlib.import_module("installed_pools")
    module.POOLS[0].add("paper")
    sent = sent_now(lambda agent: module.POOLS[0])
    importlib.reload(module)
    assert arrived(sent).mapped("player_1", 0).policy_ids == ["rock", "paper"]


@pytest.mark.slow
def test_globals_reach_workers_at_the_start_at_each_setting_and_at_a_restart(ray_cluster):
    seating.play_against("paper")
    with league(None, policy_mapping_fn=seating.helped, num_workers=1) as stream:
        settles_on(stream, {"main": {2}, "paper": {1}})
        seating.play_against("main")
        stream.workers.set_policy_mapping_fn(seating.helped)
        settles_on(stream, {"main": {2}})
        seating.play_against("no policy yet")
        ray.kill(stream.workers.remote_workers()[0])
        read_until(stream, lambda got: stream.stats()["num_worker_restarts"])
        settles_on(stream, {"main": {2}}, batches=15)
