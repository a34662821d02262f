"""The embedded Ray has a token and a folder of its own, and leaves neither behind."""

import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.support import run_script

pytestmark = pytest.mark.hosts

PRELUDE = '''
import os, subprocess, sys, psutil, ray, headrace
from pathlib import Path

def answers(**variables):
    """Whether this process's Ray answers another process that has these variables."""
    ask = "import sys, ray; ray._raylet.GcsClient(*sys.argv[1:]).internal_kv_put(b'a', b'b', True, timeout=30)"
    gcs = ray._private.worker.global_worker.gcs_client
    assert gcs.address.startswith("127.0.0.1:")
    others = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    command = [sys.executable, "-c", ask, gcs.address, gcs.cluster_id.hex()]
    asked = subprocess.run(command, env=others | variables, capture_output=True, text=True, timeout=90)
    assert not asked.returncode or "authenticat" in asked.stderr.lower(), asked.stderr
    return not asked.returncode

def folder():
    (only,) = Path(os.environ["TMPDIR"]).glob("headrace-*")
    return only
'''


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_TMPDIR", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    return lambda program: run_script(tmp_path, PRELUDE + textwrap.dedent(program))


@pytest.fixture
def short_tmpdir(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def test_each_start_has_its_own_token_with_no_home_and_a_long_tmpdir(tmp_path, monkeypatch, run):
    (long := tmp_path / ("long" * 40)).mkdir()
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the token of another cluster")
    program = """
        tokens = []
        for first in (True, False):
            with headrace.sample_stream("CartPole-v1", num_workers=1) as stream:
                stream.next_batch()
                session = Path(ray._private.worker._global_node.get_session_dir_path())
                assert session.resolve().is_relative_to(folder().resolve())
                assert folder().stat().st_mode & 0o077 == session.parents[1].stat().st_mode & 0o077 == 0
                tokens.append((folder() / "token").read_text())
                if first:
                    print(answers(RAY_AUTH_MODE="disabled"))
                else:
                    print(*[answers(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token) for token in tokens])
            assert not session.parents[1].exists()
            os.environ["RAY_AUTH_MODE"] = "disabled"
    """
    assert run(program).split() == ["False", "False", "True"]
    assert not list(long.iterdir())


def test_the_users_own_ray_has_the_users_token_before_and_after(short_tmpdir, run):
    program = """
        from headrace.cluster.actors import kill
        from headrace.cluster.embedded_ray import loopback_only
        from headrace.cluster.hold import hold_ray

        def own_ray():
            with loopback_only():
                ray.init(address="local", num_cpus=1, include_dashboard=False)
            print(ray.get(ray.remote(lambda: "ran").remote(), timeout=60))

        stream = headrace.sample_stream("CartPole-v1", num_workers=1)
        stream.next_batch()
        stream.close()
        own_ray()
        ray.shutdown()
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="mine")
        with hold_ray(None, 1):
            actor = ray.remote(type("Idle", (), {})).remote()
            ray.shutdown()  # The user's, while Headrace still holds its own.
            own_ray()
            kill([actor])
        print(answers(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="mine"))
    """
    assert run(program).split()[-3:] == ["ran", "ran", "True"]
    assert not list(short_tmpdir.glob("headrace-*"))


def test_after_a_crash_only_the_logs_stay_and_a_warning_says_where(short_tmpdir, run):
    program = """
        import logging
        logging.getLogger("headrace").addHandler(logging.StreamHandler(sys.stdout))
        with headrace.sample_stream("CartPole-v1", num_workers=1) as stream:
            stream.next_batch()
            family = psutil.Process().children(recursive=True)
            next(process for process in family if process.name() == "raylet").kill()
            try:
                list(stream)
            except headrace.ResourceError:
                pass
    """
    output = run(program)
    (folder,) = short_tmpdir.iterdir()
    assert [path.name for path in folder.iterdir()] == ["logs"]
    assert (folder / "logs" / "raylet.out").exists()
    assert str(folder / "logs") in output


def test_a_stream_whose_ray_the_user_replaced_is_saved_and_closed_and_spares_the_new_ray(short_tmpdir, run):
    program = """
        from headrace.cluster.embedded_ray import loopback_only

        stream = headrace.sample_stream("CartPole-v1", num_workers=1, inference="central", output="recording")
        stream.next_batch()
        ray.shutdown()
        with loopback_only():
            ray.init(address="local", num_cpus=1, include_dashboard=False)
        try:
            for _ in range(100):
                stream.next_batch(timeout=60)
        except headrace.ResourceError as error:
            print("shut down" in str(error))
        stream.save("stream.zip")
        stream.close()
        print(ray.get(ray.remote(lambda: "ran").remote(), timeout=60))
    """
    assert run(program).split()[-2:] == ["True", "ran"]


def test_no_process_outlives_a_learner_that_is_killed(short_tmpdir, run):
    program = """
        import time

        script = "import headrace, sys; s = headrace.sample_stream('CartPole-v1', num_workers=1); s.next_batch(); "
        script += "print(flush=True); sys.stdin.read()"
        learner = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert learner.stdout.readline()
        family = psutil.Process(learner.pid).children(recursive=True)
        assert any("Agent" in " ".join(process.cmdline()) for process in family)
        learner.kill()

        def is_alive(process):
            try:
                return process.is_running() and process.status() != "zombie"
            except psutil.NoSuchProcess:
                return False

        deadline = time.monotonic() + 30
        while any(map(is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.1)
        left = list(filter(is_alive, family))
        print("left", [process.name() for process in left])
        for process in left:
            process.kill()
    """
    assert "left []" in run(program)


def test_a_shutdown_waits_for_the_threads_that_are_about_to_call_ray(short_tmpdir, run):
    """A call that came after it would start another Ray, with Ray's defaults, or end the process."""
    program = """
        import threading

        stream = headrace.sample_stream(
            "CartPole-v1", num_workers=1, inference="central", transport="ray", max_queued_batches=10_000
        )
        stream.next_batch()
        about_to_call, begun, over = set(), threading.Event(), threading.Event()
        late_calls, wait = [], ray.wait

        def wait_after_losing_the_cpu(*args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                about_to_call.add(threading.current_thread().name)
                begun.wait(120)
                over.wait(0.5)
            if not ray.is_initialized():
                late_calls.append(threading.current_thread().name)
                sys.exit()
            return wait(*args, **kwargs)

        evaluation = stream.evaluate(10_000)
        ray.wait = wait_after_losing_the_cpu
        while len(about_to_call) < 3:
            begun.wait(0.01)
        begun.set()
        ray.shutdown()
        over.set()
        print(*sorted(about_to_call), "shut down" in str(evaluation.exception(10)))
        stream.close()
        print(late_calls)
    """
    assert run(program).split() == ["headrace-evaluate", "headrace-prefetch", "headrace-relay", "True", "[]"]


def test_a_ref_may_be_freed_at_any_moment_of_a_shutdown(short_tmpdir, run):
    """As it is by a thread of the stream, or by the collector."""
    program = """
        from headrace.cluster.hold import hold_ray

        def free_one_at_each_line(frame, event, arg):
            if frame.f_code.co_name == "shutdown" and frame.f_globals["__name__"] == "ray._private.worker":
                refs.pop()
                return free_one_at_each_line

        with hold_ray(None, 1):
            refs = [ray.put(number) for number in range(200)]
            sys.settrace(free_one_at_each_line)
            ray.shutdown()
        print(len(refs) < 190)
    """
    assert run(program).split() == ["True"]


def test_ray_starts_while_the_env_is_made_and_a_failure_or_ctrl_c_there_leaves_nothing(short_tmpdir, run):
    program = """
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def fail(how, once_ray_is_up):
            assert threading.current_thread() is threading.main_thread()
            assert not once_ray_is_up or ray.is_initialized()
            family.extend(psutil.Process().children(recursive=True))
            assert "raylet" in [process.name() for process in family]
            how()

        variables = dict(os.environ)
        for once_ray_is_up in (False, True):
            for how in (lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGINT)):
                family = []
                try:
                    headrace.sample_stream(lambda: fail(how, once_ray_is_up), num_workers=1)
                except (headrace.WorkerError, KeyboardInterrupt) as error:
                    print(type(error.__cause__ or error).__name__)
                assert not psutil.Process().children()
                assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("headrace")]
                assert not list(Path(os.environ["TMPDIR"]).iterdir())
                assert not ray.is_initialized() and dict(os.environ) == variables

        with headrace.sample_stream("CartPole-v1", num_workers=1) as stream:
            try:
                headrace.sample_stream(lambda: 1 / 0)
            except headrace.WorkerError:
                print(stream.next_batch().count)
    """
    assert run(program).split() == [*["ZeroDivisionError", "KeyboardInterrupt"] * 2, "500"]


def test_workers_get_an_envs_lasting_changes_to_the_process_and_not_its_passing_ones(short_tmpdir, run):
    program = """
        import contextlib, gymnasium
        from unittest import mock

        def make_env():
            if headrace.worker_context().worker_index == 0:
                with mock.patch.dict(os.environ, PASSING="1"), contextlib.chdir("passing"):
                    gymnasium.vector.AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1")], context="fork").close()
                    assert ray.is_initialized()  # It waits for the start, so an env never starts a second Ray.
                os.environ["LASTING"] = "1"
                os.chdir("lasting")
            env = gymnasium.make("CartPole-v1")
            on_path = os.path.abspath("../passing") in sys.path
            env.seen = os.getenv("PASSING"), os.getenv("LASTING"), Path.cwd().name, on_path
            return env

        os.mkdir("passing")
        os.mkdir("lasting")
        gymnasium.make("CartPole-v1")
        variables = dict(os.environ)
        with headrace.sample_stream(make_env, num_workers=1) as stream:
            print(*stream.workers.get_attr("seen")[0])
        assert dict(os.environ) == variables | {"LASTING": "1"}
    """
    assert run(program).split()[-4:] == ["None", "1", "lasting", "False"]


def test_two_threads_that_start_ray_at_once_leave_none_of_its_variables(short_tmpdir, run):
    program = """
        import contextlib, threading
        from headrace.cluster import hold

        def start():
            with hold.starting_ray(None, 1, held):
                pass

        def let_another_thread_go_first(address):
            hold.chosen_address = chosen_address
            first.start()
            while first.is_alive() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
                first.join(0.001)
            return chosen_address(address)

        variables = dict(os.environ)
        first = threading.Thread(target=start)
        chosen_address = hold.chosen_address
        hold.chosen_address = let_another_thread_go_first
        with contextlib.ExitStack() as held:
            start()
            first.join()
        print(dict(os.environ) == variables)
    """
    assert run(program).split() == ["True"]
