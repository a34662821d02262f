"""Which Ray, and where on it."""

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import headrace
from headrace.cluster.addresses import chosen_address, same_cluster
from headrace.cluster.embedded_ray import loopback_only
from headrace.cluster.nodes import Node, lost_among
from headrace.testing import CountingEnv


@pytest.mark.parametrize(
    ("given", "variable", "chosen"),
    [
        (None, "", "local"),
        (None, "h:1", "h:1"),
        ("auto", "h:1", "h:1"),
        ("auto", "", "auto"),
        ("local", "h:1", "local"),
    ],
)
def test_ray_address_stands_in_as_it_does_in_ray(monkeypatch, given, variable, chosen):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    assert chosen_address(given) == chosen


def test_ray_client_is_refused_from_the_environment_too(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://head:10001")
    with pytest.raises(headrace.OptionError, match="RAY_ADDRESS"):
        chosen_address(None)


@pytest.mark.parametrize(
    ("address", "running", "same"),
    [
        ("10.0.0.5:1", "10.0.0.5:1", True),
        ("localhost:1", "10.0.0.5:1", True),
        ("10.0.0.5:2", "10.0.0.5:1", False),
        ("10.0.0.6:1", "10.0.0.5:1", False),
        ("127.0.0.1:1", "10.0.0.6:1", False),
    ],
)
def test_two_addresses_are_one_cluster_only_if_the_hosts_match_too(address, running, same):
    assert same_cluster(address, running, node_ip="10.0.0.5") == same


def test_ray_client_is_refused_when_the_user_has_connected_through_it(monkeypatch):
    monkeypatch.setattr("ray.util.client.ray.is_connected", lambda: True)
    with pytest.raises(headrace.OptionError, match="Ray Client"):
        headrace.WorkerSet(CountingEnv, num_workers=1)


def test_a_node_is_lost_if_it_died_unasked_and_its_machine_has_not_rejoined():
    nodes = [
        Node("alive", "a", "10.0.0.1", started_at=0),
        Node("scaled down", "b", "10.0.0.2", started_at=0, died_at=10, was_retired=True),
        Node("came back", "c", "10.0.0.3", started_at=0, died_at=10),
        Node("its successor", "c", "10.0.0.3", started_at=20),
        Node("died first", "d", "10.0.0.4", started_at=0, died_at=10),
        Node("died again", "d", "10.0.0.4", started_at=20, died_at=30),
    ]
    assert [node.node_id for node in lost_among(nodes)] == ["died again"]


def test_a_private_name_that_has_moved_is_named_with_the_versions_that_work(monkeypatch):
    monkeypatch.delattr("ray._private.services.start_api_server")
    with pytest.raises(headrace.ResourceError, match=r"start_api_server.*Ray [\d.]+ to [\d.]+ work"), loopback_only():
        pass


@pytest.mark.parametrize("captures", [True, False], ids=["as in Tune", "plain"])
@pytest.mark.slow
def test_in_a_placement_group_workers_and_their_replacements_take_its_bundles(ray_cluster, captures):
    def trial():
        with pytest.raises(headrace.ResourceError, match="16 CPU"):
            headrace.WorkerSet(CountingEnv, num_workers=16)
        with headrace.sample_stream(CountingEnv, num_workers=1, num_cpus=14, train_batch_size=50) as stream:
            first = stream.next_batch(timeout=90)["obs"][0, 0]
            ray.kill(stream.workers.remote_workers()[0])
            while stream.next_batch(timeout=90)["obs"][0, 0] == first:
                pass
            where = stream.workers.remote_workers()[0].__ray_call__.remote(
                lambda _: ray.get_runtime_context().get_placement_group_id()
            )
            return ray.get(where, timeout=60)

    group = ray.util.placement_group([{"CPU": 1}, {"CPU": 14}])
    try:
        strategy = PlacementGroupSchedulingStrategy(group, 0, captures)
        assert ray.get(ray.remote(trial).options(scheduling_strategy=strategy).remote(), timeout=170) == group.id.hex()
    finally:
        ray.util.remove_placement_group(group)
