"""What needs a process of its own: the embedded Ray, the command line, installs, and a cluster of two nodes."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from headrace import MLPPolicy, Recorder, RolloutWorker, save_policies
from headrace.cli import main
from tests.support import eventually, is_gone, run_script

ROOT = Path(__file__).parents[1]


def test_neither_importing_nor_sampling_in_process_loads_ray_or_torch(tmp_path):
    program = """
        import sys, headrace
        with headrace.sample_stream("CartPole-v1", headrace.MLPPolicy, num_workers=0) as stream:
            print(stream.next_batch().count, "ray" in sys.modules, "torch" in sys.modules)
    """
    assert run_script(tmp_path, program).split() == ["500", "False", "False"]


def test_a_missing_extra_is_named(tmp_path):
    program = """
        import sys, headrace
        sys.modules.update(dict.fromkeys(["torch", "ale_py", "pyarrow"]))
        for name, argument in [("TorchPolicy", None), ("sample_stream", "ALE/Pong-v5"), ("Recorder", "x")]:
            try:
                getattr(headrace, name)(argument)
            except headrace.HeadraceError as error:
                print(error)
    """
    output = run_script(tmp_path, program)
    assert all(f"headrace[{extra}]" in output for extra in ("torch", "atari", "offline"))


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def test_the_embedded_ray_stays_on_loopback_and_ctrl_c_leaves_no_process(tmp_path):
    # Ray is imported first, as it is in many programs, so its setting from the environment is already read.
    program = """
import ray, headrace
stream = headrace.sample_stream("CartPole-v1", num_workers=3)
stream.next_batch()
print("CPUs", ray.cluster_resources()["CPU"], flush=True)
for batch in stream:
    pass
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + program
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, start_new_session=True, **pipes) as driver:
        try:
            assert next(line for line in driver.stdout if line.startswith("CPUs")) == "CPUs 3.0\n"
            family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            commands = " ".join(" ".join(process.cmdline()) for process in family if not is_gone(process.pid))
            assert "raylet" in commands
            assert "dashboard/dashboard.py" not in commands
            pids = {process.pid for process in family}
            sockets = [socket for socket in psutil.net_connections("inet") if socket.pid in pids]
            assert len(sockets) > 5
            assert all(is_loopback(end) for socket in sockets for end in (socket.laddr, socket.raddr) if end)
        finally:
            os.killpg(driver.pid, signal.SIGINT)
            driver.wait(60)
    eventually(lambda: all(is_gone(process.pid) for process in family))


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_runs_beside_a_users_own_workers_and_replay_modules(tmp_path, source):
    if not shutil.which("git") and source == "git":
        pytest.skip("git is not installed")
    clone, site, project = tmp_path / "clone", tmp_path / "site", tmp_path / "project"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests", "docs")
    shutil.copytree(ROOT, clone, symlinks=True, ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "git":
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=clone, check=True)
        package = f"git+{clone.as_uri()}"
    else:
        subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package], check=True)
    assert {path.name for path in site.iterdir() if "-info" not in path.name} == {"bin", "headrace"}
    assert (site / "headrace" / "py.typed").exists()
    project.mkdir()
    (project / "replay.py").write_text("raise ImportError('the replay.py of the user')")
    (project / "workers.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')")
    program = f"""
        import os, sys
        sys.path.insert(1, {str(site)!r})
        os.environ["PYTHONPATH"] = {str(site)!r}
        import headrace, ray, workers
        assert headrace.__file__.startswith({str(site)!r})
        for _ in range({1 + (source == "wheel")}):
            with headrace.sample_stream(workers.make, num_workers=1) as stream:
                counts = [stream.next_batch().count for _ in range(5)]
            assert not ray.is_initialized()
        print("counts", sum(counts))
    """
    assert "counts 2500" in run_script(project, program)


@pytest.mark.slow
def test_workers_on_a_second_node_outlive_the_loss_of_that_node(tmp_path):
    program = f"""
        import sys
        sys.path.append({str(ROOT)!r})
        import numpy as np, ray, headrace
        from ray.cluster_utils import Cluster
        from headrace.testing import CountingEnv, CountingPolicy
        from headrace.cluster.embedded_ray import loopback_only
        from tests.support import assert_no_counted_step_repeats, balanced, fresh, read_until

        def on_version(stream, policy, action):
            policy.action = action
            stream.broadcast_new_weights()
            seen = set()
            def both(got):
                seen.update(got[-1]["obs"][got[-1]["actions"] == action, 0].tolist())
                return len(seen) >= 2
            return read_until(stream, both)

        with loopback_only():
            cluster = Cluster(initialize_head=True, head_node_args={{"num_cpus": 0, "include_dashboard": False}})
            try:
                node = cluster.add_node(num_cpus=2)
                policy = CountingPolicy()
                weights = lambda: policy.get_weights() | {{"large": np.zeros(100_000)}}
                with headrace.sample_stream(
                    CountingEnv, policy, address=cluster.address, weights_fn=weights, broadcast_interval=10**6
                ) as stream:
                    where = lambda _: ray.get_runtime_context().get_node_id()
                    nodes = lambda: {{ray.get(w.__ray_call__.remote(where)) for w in stream.workers.remote_workers()}}
                    batches = on_version(stream, policy, 1)
                    assert nodes() == {{node.node_id}}
                    cluster.remove_node(node, allow_graceful=False)
                    node = cluster.add_node(num_cpus=2)
                    batches += on_version(stream, policy, 2)
                    assert nodes() == {{node.node_id}}
                    ray.kill(stream._engine._weights.relay.actors()[0])
                    batches += on_version(stream, policy, 3)
                    assert (fresh(batches, "actions") == fresh(batches, "weights_version")).all()
                    assert_no_counted_step_repeats(batches)
                    print("restarts", balanced(stream)["num_worker_restarts"] >= 2)
                assert not ray.is_initialized()
            finally:
                cluster.shutdown()
    """
    assert "restarts True" in run_script(tmp_path, program)


def test_inspect_summarises_a_recording_and_a_checkpoint(tmp_path, capfd):
    worker = RolloutWorker("CartPole-v1", MLPPolicy, seed=0)
    episodes = worker.sample(num_episodes=3)
    with Recorder(tmp_path / "recording") as recorder:
        recorder.write(episodes)
    save_policies(tmp_path / "checkpoint", {"champion": worker.policy})
    assert main(["inspect", str(tmp_path / "recording"), "--json"]) == 0
    summary = json.loads(capfd.readouterr().out)
    assert (summary["steps"], summary["episodes"]) == (episodes.count, 3)
    assert main(["inspect", str(tmp_path / "checkpoint")]) == 0
    assert "champion" in capfd.readouterr().out
    assert main(["inspect", str(tmp_path / "absent")]) == 1
    assert "absent" in capfd.readouterr().err
