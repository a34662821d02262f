"""Saving over a file never lets more people read it."""

import os
import stat
import struct
import sys

import pytest

import headrace
from headrace.core.files import replacing
from headrace.testing import CountingEnv


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def replace(path):
    """Returns the mode that the hidden file had."""
    with replacing(path) as partial:
        partial.write_text("new")
        return mode_of(partial)


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o640, 0o664])
def test_the_mode_is_kept_and_the_hidden_file_is_private(tmp_path, mode):
    path = tmp_path / "file"
    assert replace(path) == mode_of(path) == 0o644
    path.chmod(mode)
    assert replace(path) == 0o600
    assert mode_of(path) == mode
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away.")
def test_the_owners_are_kept(tmp_path):
    replace(path := tmp_path / "file")
    os.chown(path, 1234, 4321)
    replace(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)


@pytest.mark.skipif(sys.platform != "linux", reason="Access lists are Linux's.")
def test_an_access_list_is_kept_so_that_its_mask_does_not_pass_to_the_group(tmp_path):
    replace(path := tmp_path / "file")
    nobody = 2**32 - 1
    entries = [(0x01, 6, nobody), (0x02, 4, os.getuid()), (0x04, 0, nobody), (0x10, 4, nobody), (0x20, 0, nobody)]
    access_list = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", access_list)
    except OSError:
        pytest.skip("The filesystem has no access lists.")
    replace(path)
    assert os.getxattr(path, "system.posix_acl_access") == access_list


def test_a_stream_and_a_buffer_stay_private(tmp_path):
    buffer = headrace.ReplayBuffer(100)
    with headrace.sample_stream(CountingEnv, num_workers=0, train_batch_size=50) as stream:
        buffer.add(stream.next_batch())
        for name, save in {"stream": stream.save, "buffer": buffer.save}.items():
            save(tmp_path / name)
            (tmp_path / name).chmod(0o600)
            save(tmp_path / name)
            assert mode_of(tmp_path / name) == 0o600


def test_every_file_of_a_checkpoint_stays_private(tmp_path):
    env = CountingEnv()
    policies = {"first": headrace.RandomPolicy(env.observation_space, env.action_space, {})}
    headrace.save_policies(tmp_path, policies)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    headrace.save_policies(tmp_path, policies | {"second": policies["first"]})
    assert [mode_of(file) for file in tmp_path.iterdir()] == [0o600] * 3
