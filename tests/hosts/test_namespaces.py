"""A cluster of three hosts with real links between them, which are network namespaces on this machine."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.hosts
ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "scripts/benchmarks"

PROGRAM = f"""
import logging, sys
from functools import partial
from pathlib import Path
sys.path += [{str(ROOT)!r}, {str(BENCHMARKS)!r}]
from soaking.network import ADDRESS, Head

# By default Ray takes a minute to declare a silent node dead.
checks = dict(health_check_period_ms=1000, health_check_timeout_ms=4000, health_check_failure_threshold=3)
head = Head(Path.cwd(), {{}}, worker_niceness=0, **checks)
disk = Path("disk").absolute()
disk.mkdir()
hosts = [head.add_host(1, {{"shares_disk": 1}}), head.add_host(1, {{}}, own_disk=disk)]

import ray, headrace
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import assert_no_counted_step_repeats, fresh, read_until

warnings = []
logging.getLogger("headrace").addFilter(lambda record: warnings.append(record.getMessage()) or True)

def env_names(batches):
    return set(fresh(batches, "obs")[:, 0].tolist())

env = partial(CountingEnv, step_seconds=0.002)
policy = CountingPolicy()
options = dict(num_workers=2, num_aggregation_workers=2, train_batch_size=50, broadcast_interval=10**6)
with headrace.sample_stream(env, policy, address="auto", **options) as stream:
    batches = read_until(stream, lambda got: len(env_names(got)) == 2)
    hostnames = {{node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}}
    places = [hostnames[actor["Address"]["NodeID"]] for actor in ray._private.state.actors().values()]
    # Two aggregation actors and the weights actor are with the learner.
    assert sorted(places) == ["host1", "host1", "host1", "host2", "host3"], places

    hosts[1].cut()
    policy.action = 1
    stream.broadcast_new_weights()
    batches += read_until(stream, lambda got: (got[-1]["actions"] == 1).all())
    cure = "host3 (10.99.0.3) dead, and a dead node does not rejoin by itself"
    batches += read_until(stream, lambda _: any(cure in text and ADDRESS in text for text in warnings))
    batches += read_until(stream, lambda _: any("needs 1 CPU" in text and cure in text for text in warnings))

    hosts[1].heal()
    hosts[1].start_ray()
    known = env_names(batches)
    batches += read_until(stream, lambda got: env_names(got[-1:]) - known)
    assert (batches[-1]["actions"] == 1).all()
assert_no_counted_step_repeats(batches)

try:
    headrace.sample_stream(env, address="auto", num_workers=1, output=disk / "recording")
    sys.exit("An output that host3 does not share was accepted.")
except headrace.StorageError as error:
    assert "another folder on host3 than on host1" in str(error), error
assert not list(disk.iterdir())
on_host2 = dict(address="auto", num_workers=1, resources={{"shares_disk": 1}})
with headrace.sample_stream(env, output=disk / "recording", **on_host2) as stream:
    stream.next_batch()
assert list(disk.rglob("*.parquet"))
print("passed")
"""


@pytest.mark.timeout(420)
def test_helpers_stay_with_the_learner_a_lost_node_is_named_and_rejoins_and_an_unshared_output_is_refused(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    network = importlib.import_module("soaking.network")
    reason = network.why_unavailable()
    if reason:
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Ray refuses a long path for its sockets.
        Path(folder, "program.py").write_text(PROGRAM)
        command = network.isolated(sys.executable, "program.py")
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed" in done.stdout
