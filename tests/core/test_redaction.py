"""No key, password or signature in a URI is shown, by any route."""

import logging
import threading
import traceback
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import headrace
from headrace.cli import main
from headrace.core.redaction import redacted

LOOPBACK = "endpoint_override=127.0.0.1:9&scheme=http&region=us-east-1"


@pytest.fixture
def secret():
    """A new one for each test, since those that were noted are remembered."""
    return uuid.uuid4().hex


def all_that_is_shown(error):
    shown = "".join(traceback.format_exception(error))
    while error:
        shown += repr(error)
        error = error.__cause__ or error.__context__
    return shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at s3://ID:a/b+c@d@bucket/run now", "at s3://***@bucket/run now"),
        ("'https://tok@host/a' and redis://:pw@host:1", "'https://***@host/a' and redis://***@host:1"),
        ("s3:/ID:pw@bucket", "s3://***@bucket"),
        ("'https://host/a.parquet?sv=1&sig=ab%2F'", "'https://host/a.parquet?sv=***&sig=***'"),
        ("zip://a.json::ftp://me:pw@host/a.zip", "zip://a.json::ftp://***@host/a.zip"),
        ("abfs://container@account.dfs.core.windows.net/a", None),
        ("s3://bucket/run@2/a=1/x.parquet, /home/me@host/what?x=1", None),
    ],
)
def test_only_the_private_parts_of_a_uri_are_masked(text, shown):
    assert redacted(text) == (shown or text)


@pytest.mark.parametrize(
    "form", ["s3://ID:{}@bucket/a?" + LOOPBACK, "s3://ID:a {}/b@bucket/a", "https://127.0.0.1:9/a?X-Amz-Signature={}"]
)
@pytest.mark.parametrize("kind", [str, Path])
def test_what_must_be_local_is_refused_without_the_secret(tmp_path, monkeypatch, secret, form, kind):
    monkeypatch.chdir(tmp_path)
    uri = kind(form.format(secret))
    for call in (headrace.ReplayBuffer.load, headrace.ReplayBuffer(10).save, headrace.load_policies_from_checkpoint):
        with pytest.raises(headrace.HeadraceError, match="must be local") as caught:
            call(uri)
        assert secret not in all_that_is_shown(caught.value)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_uri_that_cannot_be_parsed_is_refused_without_the_secret(tmp_path, monkeypatch, secret, kind):
    monkeypatch.chdir(tmp_path)
    uri = kind(f"s3://ID:{secret}/x y@bucket/run?{LOOPBACK}")
    for call in (headrace.read_recording, lambda uri: headrace.sample_stream("CartPole-v1", num_workers=0, output=uri)):
        with pytest.raises(headrace.HeadraceError) as caught:
            call(uri)
        assert secret not in all_that_is_shown(caught.value)
    assert not list(tmp_path.iterdir())


class Forbidding(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        return


def test_a_signed_url_that_a_server_refuses_is_not_shown(secret, capsys):
    pytest.importorskip("aiohttp")
    with HTTPServer(("127.0.0.1", 0), Forbidding) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.parquet?se=2030&sig={secret * 9}%2B"
        try:
            with pytest.raises(headrace.HeadraceError, match=r"a\.parquet") as caught:
                list(headrace.read_recording(url))
            assert main(["inspect", url]) == 1
        finally:
            server.shutdown()
    with pytest.raises(SystemExit):
        main(["inspect", "first", url.replace(secret, secret[::-1])])
    shown = all_that_is_shown(caught.value) + capsys.readouterr().err
    assert secret not in shown and secret[::-1] not in shown


class DeniedError(Exception):
    def __str__(self):
        return f"the password {self.password} is wrong"


class Denying(MemoryFileSystem):
    """Takes the probe at the start, and no file after it."""

    def __init__(self, password):
        super().__init__()
        self.password = password

    def mv(self, source, target, **options):
        if target.endswith(".parquet") and self.password:
            error = DeniedError()
            error.password = self.password
            raise error
        super().mv(source, target, **options)


def test_a_filesystems_own_errors_lose_the_secret_on_the_recorders_thread_too(secret, monkeypatch):
    monkeypatch.setattr("headrace.replay.recordings.writing.background._PAUSES_S", ())
    fsspec.register_implementation("denying", Denying, clobber=True)
    with headrace.Recorder(f"denying://{uuid.uuid4()}", filesystem_kwargs={"password": secret}) as recorder:
        recorder.write({"rewards": [1.0]})
        with pytest.raises(headrace.HeadraceError, match=r"the password \*\*\* is wrong") as caught:
            recorder.flush()
        Denying(password=secret).password = None  # fsspec hands out the same instance again.
    assert isinstance(caught.value.__cause__, DeniedError)
    assert secret not in all_that_is_shown(caught.value)


def test_an_envs_error_and_the_log_lose_the_secret(secret, caplog):
    def make():
        raise ConnectionError(111, "Refused", f"https://me:{secret}@127.0.0.1:9/env")

    with pytest.raises(headrace.HeadraceError, match="Refused") as caught:
        headrace.sample_stream(make, num_workers=0)
    logging.getLogger("headrace").warning("Lost %s", f"https://127.0.0.1:9/?token={secret}")
    assert "Lost https" in caplog.text
    assert secret not in all_that_is_shown(caught.value) + caplog.text
