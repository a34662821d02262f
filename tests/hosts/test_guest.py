"""The process is the user's: its signals, threads, forks and environment."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap

import psutil
import pytest

from tests.support import eventually, is_gone, run_script

pytestmark = pytest.mark.hosts


@pytest.fixture(autouse=True)
def logs_stay_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))


def test_the_embedded_ray_leaves_handlers_and_environment_as_they_were(tmp_path):
    program = """
        import faulthandler, os, signal, headrace, gymnasium

        def state():
            caught = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
            native = int(caught[0].split()[1], 16) & 0x7FFFFFFF  # The others are the C library's own.
            return dict(os.environ), [signal.getsignal(n) for n in range(1, 32)], native, faulthandler.is_enabled()

        gymnasium.make("CartPole-v1")
        for handler in (signal.SIG_DFL, lambda *_: print("called")):
            signal.signal(signal.SIGTERM, handler)
            before = state()
            with headrace.sample_stream("CartPole-v1", num_workers=1) as stream:
                stream.next_batch()
                assert state()[0] == before[0]
                if callable(handler):
                    assert state() == before
                    os.kill(os.getpid(), signal.SIGTERM)
                    stream.next_batch()
            assert state() == before
    """
    assert run_script(tmp_path, program).split() == ["called"]


def test_the_embedded_ray_leaves_handlers_that_c_code_installed(tmp_path):
    program = """
        import faulthandler, signal, headrace
        from headrace.core.process.signals import os_handler

        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.enable()
        for name in "INT TERM USR1 USR2 ALRM URG CHLD PIPE HUP QUIT".split():
            faulthandler.register(signal.Signals[f"SIG{name}"], open("dump", "a"), all_threads=False, chain=True)

        def handlers():
            return {number.name: os_handler(number) for number in signal.Signals}

        before = handlers()
        with headrace.sample_stream("CartPole-v1", num_workers=1) as stream:
            stream.next_batch()
            print("open", *dict(handlers().items() - before.items()))
        print("closed", *dict(handlers().items() - before.items()))
    """
    assert run_script(tmp_path, program).split() == ["open", "closed"]


def signalled(tmp_path, program, send):
    (tmp_path / "job.py").write_text(textwrap.dedent(program))
    with subprocess.Popen(
        [sys.executable, "job.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            family = psutil.Process(job.pid).children(recursive=True)
            send(job)
            output = job.communicate(timeout=90)[0]
        finally:
            job.kill()
    eventually(lambda: all(is_gone(process.pid) for process in family), 120)
    return job.returncode, output


@pytest.mark.parametrize("whom", ["the learner", "the whole job"])
def test_sigterm_unwinds_and_a_slow_checkpoint_is_written_though_it_comes_twice(tmp_path, whom):
    program = """
        import os, signal, time, headrace
        with headrace.sample_stream("CartPole-v1", num_workers=1) as stream:
            try:
                stream.next_batch()
                print("ready", flush=True)
                for batch in stream:
                    pass
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(5)
                stream.save("state.zip")
                print("saved")
    """
    send = os.kill if whom == "the learner" else os.killpg
    status, output = signalled(tmp_path, program, lambda job: send(job.pid, signal.SIGTERM))
    assert (status, "saved" in output, (tmp_path / "state.zip").exists()) == (signal.SIGTERM, True, True)


def test_the_learner_outlives_a_raylet_that_takes_its_leave(tmp_path, monkeypatch):
    """As when a whole job gets SIGTERM, and the GCS is the last to go and tells of the raylet's end."""
    program = """
        import time, psutil, ray, headrace
        from headrace.cluster.embedded_ray import loopback_only
        with loopback_only():  # The embedded Ray would ignore the signal.
            ray.init(address="local", num_cpus=1, include_dashboard=False)
        with headrace.sample_stream("CartPole-v1", headrace.MLPPolicy, num_workers=1) as stream:
            stream.next_batch()
            next(p for p in psutil.Process().children() if p.name() == "raylet").terminate()
            while ray.nodes()[0]["Alive"]:
                time.sleep(0.1)
            time.sleep(2)
            stream.save("state.zip")
        print("saved")
    """
    with tempfile.TemporaryDirectory() as short:  # Ray's own start refuses a long path for its sockets.
        monkeypatch.setenv("RAY_TMPDIR", short)
        assert "saved" in run_script(tmp_path, program)


def test_a_pre_emption_handler_may_save_the_stream_and_exit(tmp_path):
    program = """
        import signal, sys, headrace
        options = dict(env="CartPole-v1", replay_proportion=1, replay_buffer_num_slots=50)

        def pre_empted(*_):
            stream.save("state.zip")
            sys.exit()

        signal.signal(signal.SIGTERM, pre_empted)
        try:
            with headrace.sample_stream(num_workers=1, **options) as stream:
                for count, batch in enumerate(stream):
                    if count == 10:
                        print("ready", flush=True)
        finally:
            with headrace.sample_stream(num_workers=0, resume_from="state.zip", **options) as resumed:
                s = resumed.stats()
                print("resumed", s["num_steps_sampled"] == s["num_steps_delivered"] + s["num_steps_dropped"] > 0)
    """
    status, output = signalled(tmp_path, program, lambda job: os.killpg(job.pid, signal.SIGTERM))
    assert (status, "resumed True" in output) == (0, True)


def test_a_stream_outlives_the_thread_that_opened_it(tmp_path):
    program = """
        import os, threading, time, psutil, headrace
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            opener = pool.submit(threading.get_native_id).result()
            stream = pool.submit(headrace.sample_stream, "CartPole-v1", num_workers=1).result()
        while os.path.exists(f"/proc/self/task/{opener}"):  # As it ends, the kernel kills the children tied to it.
            time.sleep(0.01)
        with stream:
            stream.workers.resize(2)
            print(len(stream.workers.get_attr("num_envs")), stream.next_batch().count)
            alive = {p.name() for p in psutil.Process().children() if p.status() != "zombie"}
        assert {"raylet", "gcs_server"} <= alive
    """
    assert run_script(tmp_path, program).split()[-2:] == ["2", "500"]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_forked_child_is_refused_and_its_exit_touches_nothing(tmp_path, num_workers):
    program = f"""
        import os, sys, numpy as np, headrace
        from headrace.testing import CountingEnv

        with headrace.sample_stream(CountingEnv, num_workers={num_workers}, output="out") as stream:
            stream.next_batch()
            for way in ("exit", "raise"):
                if not (child := os.fork()):
                    uses = [stream.next_batch, stream.stats, stream.broadcast_new_weights, lambda: stream.save("x")]
                    for use in [*uses, stream.pop_episodes, lambda: stream.workers.get_attr("spec")]:
                        try:
                            use()
                        except headrace.HeadraceError as error:
                            assert "forked child" in str(error)
                        else:
                            os._exit(9)
                    sys.exit(3) if way == "exit" else 1 / 0  # Either way it leaves the `with`.
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            stream.workers.get_attr("spec")
            for _ in range(20):
                stream.next_batch(timeout=60)
            assert stream.stats()["num_worker_restarts"] == 0
        steps = np.concatenate([np.stack([b["eps_id"], b["t"]], 1) for b in headrace.read_recording("out")])
        assert len(np.unique(steps, axis=0)) == len(steps) >= 10_500
    """
    assert run_script(tmp_path, program).split()[-2:] == ["3", "1"]


@pytest.mark.parametrize(
    ("victim", "how", "options"),
    [
        ("raylet", "SIGKILL", {"transport": "ray", "max_worker_restarts": 0}),
        ("raylet", "SIGSTOP", {"transport": "ray", "deterministic": True}),
        ("gcs_server", "SIGKILL", {"num_aggregation_workers": 1}),
        ("gcs_server", "SIGSTOP", {"inference": "central"}),
    ],
)
def test_the_loss_of_ray_is_an_error_in_time_to_save_and_a_new_stream_works(tmp_path, victim, how, options):
    program = f"""
        import signal, time, numpy as np, psutil, headrace
        from headrace.testing import CountingEnv, CountingPolicy

        policy = CountingPolicy()
        weights = lambda: policy.get_weights() | {{"large": np.random.rand(100_000)}}  # For the object store.
        options = dict(seed=0, replay_proportion=1, replay_buffer_num_slots=50, weights_fn=weights)
        with headrace.sample_stream(CountingEnv, policy, num_workers=1, **options, **{options}) as stream:
            for _ in range(5):
                stream.next_batch()
            family = psutil.Process().children(recursive=True)
            time.sleep(1)
            next(p for p in family if p.name() == {victim!r}).send_signal(signal.{how})
            began = time.monotonic()
            try:
                for batch in stream:
                    assert time.monotonic() - began < 60
            except headrace.ResourceError as error:
                print(error)
            stream.save("state.zip")
        alive = {{p.name() for p in family if p.is_running() and p.status() != "zombie"}}
        assert not alive & {{"raylet", "gcs_server"}}
        with headrace.sample_stream(CountingEnv, policy, num_workers=1, resume_from="state.zip", **options) as stream:
            print("again", stream.next_batch().count)
        for process in family:  # Ray's agents outlive their raylet.
            if process.is_running():
                process.kill()
    """
    output = run_script(tmp_path, program, timeout=170)
    assert f"Ray's {'raylet' if victim == 'raylet' else 'GCS'}" in output
    assert "again 500" in output
    assert [path.name for path in tmp_path.glob("headrace-*/*")] == ["logs"]


def test_a_call_that_waits_for_a_lost_gcs_does_not_end_the_process(tmp_path):
    """By default Ray ends it after 60 s."""
    program = """
        import threading, time, psutil, ray, headrace

        with headrace.sample_stream("CartPole-v1", num_workers=1) as stream:
            stream.next_batch()
            family = psutil.Process().children(recursive=True)
            next(p for p in family if p.name() == "gcs_server").kill()
            threading.Thread(target=ray.remote(type("New", (), {})).remote, daemon=True).start()
            time.sleep(80)
            stream.save("state.zip")
        for process in family:
            if process.is_running():
                process.kill()
        print("alive")
    """
    assert "alive" in run_script(tmp_path, program, timeout=170)


def test_the_exit_of_a_forked_child_leaves_a_policy_map_its_files(tmp_path):
    program = """
        import os, sys, headrace
        spaces = headrace.env_spaces("CartPole-v1")
        with headrace.PolicyMap(capacity=1) as policies:
            for name in "ab":
                policies[name] = headrace.MLPPolicy(*spaces)
            if not (child := os.fork()):
                sys.exit()
            os.waitpid(child, 0)
            print(type(policies["a"]).__name__)
    """
    assert run_script(tmp_path, program).split() == ["MLPPolicy"]
