"""It runs where people launch it: under uv and torchrun, and on the cluster that the environment names."""

import importlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import headrace
from tests.support import run_script

pytestmark = pytest.mark.hosts
ROOT = Path(__file__).parents[2]


def test_under_uv_run_from_a_subfolder_of_a_project_with_large_files(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\n')
    (folder := tmp_path / "experiments").mkdir()
    with (folder / "recording.parquet").open("wb") as file:
        file.truncate(600 << 20)
    (folder / "train.py").write_text(
        "import headrace\n"
        "with headrace.sample_stream('CartPole-v1', num_workers=1) as stream:\n"
        "    print('steps', stream.next_batch().count)\n"
    )
    import uv  # Only the hosts' environment has it, and the others collect this file too.

    command = [uv.find_uv_bin(), "run", "--offline", "--no-sync", "--python", sys.executable, "train.py"]
    variables = os.environ | {"UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=150)
    assert "steps 500" in done.stdout, done.stderr


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("num_workers", "max_steps"), [(0, 400_000), (1, 3_000)], ids=["learns", "two Rays"])
def test_two_ranks_end_with_the_same_weights_and_statistics(tmp_path, monkeypatch, num_workers, max_steps):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    flags = f"--num-workers {num_workers} --max-steps {max_steps} --deterministic --json --save".split()
    command = [*torchrun, f"--master-port={port}", ROOT / "scripts/examples/impala_ddp.py", *flags, tmp_path]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stderr
    first, second = (load_file(next((tmp_path / f"rank-{rank}").glob("*.safetensors"))) for rank in (0, 1))
    assert first.keys() == second.keys()
    assert all(np.array_equal(first[name], second[name]) for name in first)
    monkeypatch.syspath_prepend(ROOT / "scripts/examples")
    classes = [importlib.import_module("impala_cartpole").ActorCritic]
    assert list(headrace.load_policies_from_checkpoint(tmp_path / "rank-1", policy_classes=classes)) == ["main"]
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["episode_return_mean"] >= 400 or num_workers


CLUSTER = f"""
        import logging, os, signal, sys, time
        sys.path.append({str(ROOT)!r})
        import numpy as np, pytest, ray, headrace
        from ray.cluster_utils import Cluster
        from headrace.cluster.embedded_ray import loopback_only
        from headrace.testing import CountingEnv, CountingPolicy
        from tests.support import fresh, kill, read_until

        warnings = []
        logging.getLogger("headrace").addFilter(lambda record: warnings.append(record.getMessage()))

        def on_cluster(test):
            with loopback_only():
                cluster = Cluster(initialize_head=True, head_node_args={{"num_cpus": 0, "include_dashboard": False}})
                try:
                    test(cluster)
                finally:
                    cluster.shutdown()
            print("passed")
"""


def test_ray_address_is_honoured_and_local_overrides_it(tmp_path):
    program = """
        @on_cluster
        def test(cluster):
            cluster.add_node(num_cpus=1)
            os.environ["RAY_ADDRESS"] = cluster.address
            with headrace.sample_stream(CountingEnv, num_workers=1) as stream:
                assert stream.next_batch().count and ray.get_runtime_context().gcs_address == cluster.address
                port = cluster.address.rpartition(":")[2]
                headrace.WorkerSet(CountingEnv, num_workers=1, num_cpus=0, address=f"localhost:{port}").close()
                for address in (f"127.0.0.2:{port}", "local"):
                    with pytest.raises(headrace.ResourceError, match="is connected to"):
                        headrace.WorkerSet(CountingEnv, num_workers=1, address=address)
            with headrace.sample_stream(CountingEnv, num_workers=1, address="local") as stream:
                assert stream.next_batch().count and ray.get_runtime_context().gcs_address != cluster.address
    """
    assert "passed" in run_script(tmp_path, CLUSTER + program)


def test_workers_go_on_without_a_node_and_through_a_frozen_weights_actor(tmp_path):
    program = """
        @on_cluster
        def test(cluster):
            nodes = [cluster.add_node(num_cpus=1, resources={"licence": 1}) for _ in range(2)]
            policy, options = CountingPolicy(), dict(resources={"licence": 1}, broadcast_interval=10**6)
            with headrace.sample_stream(CountingEnv, policy, address=cluster.address, **options) as stream:
                names = lambda batches: set(fresh(batches, "obs")[:, 0].tolist())
                known = names(read_until(stream, lambda got: len(names(got[-20:])) == 2))
                kill(stream._engine._weights.relay.actors()[0], signal.SIGSTOP)
                policy.action = 1
                stream.broadcast_new_weights()
                read_until(stream, lambda got: len(got) > 20)
                assert not warnings
                read_until(stream, lambda got: (got[-1]["actions"] == 1).all())
                assert "weights actor gave no answer" in warnings[0] and not stream.stats()["num_worker_restarts"]

                cluster.remove_node(nodes[0], allow_graceful=False)
                read_until(stream, lambda _: any("needs 1 CPU, 1 licence" in warning for warning in warnings))
                read_until(stream, lambda got: len(got) > 20)
                cluster.add_node(num_cpus=1, resources={"licence": 1})
                read_until(stream, lambda got: names(got[-1:]) - known)
    """
    assert "passed" in run_script(tmp_path, CLUSTER + program, timeout=170)


def test_workers_and_inference_servers_are_counted_together_also_after_the_loss_of_a_node(tmp_path):
    program = """
        @on_cluster
        def test(cluster):
            servers_node = cluster.add_node(num_cpus=1)
            options = dict(inference="central", address=cluster.address, train_batch_size=50)
            with pytest.raises(headrace.ResourceError, match="beside 1 inference servers"):
                headrace.sample_stream(CountingEnv, num_workers=1, **options)

            options |= dict(resources={"env": 1}, wait_for_resources=True)
            with headrace.sample_stream(CountingEnv, CountingPolicy, num_workers=2, **options) as stream:
                ray.get(stream.workers.inference_servers()[0].stats.remote(), timeout=120)
                cluster.add_node(num_cpus=2, resources={"env": 2})
                read_until(stream, lambda got: len(set(fresh(got[-20:], "obs")[:, 0].tolist())) == 2)
                cluster.remove_node(servers_node, allow_graceful=False)
                read_until(stream, lambda _: any("gave up its place" in warning for warning in warnings))
                read_until(stream, lambda got: len(got) > 50)
                assert stream.stats()["num_worker_restarts"] == 1
    """
    assert "passed" in run_script(tmp_path, CLUSTER + program)
