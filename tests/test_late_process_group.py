"""A stream that opened before `init_process_group` does not go on as if it were the only learner."""

import pytest

from headrace import OptionError, sample_stream
from headrace.testing import CountingEnv

distributed = pytest.importorskip("torch.distributed")
fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")


@pytest.fixture
def join(monkeypatch):
    """Makes this process one of two ranks, through torch's own group without peers."""
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    yield lambda rank: distributed.init_process_group("fake", store=fake_pg.FakeStore(), rank=rank, world_size=2)
    distributed.destroy_process_group()


@pytest.mark.parametrize(("variable", "rank"), [(None, 0), (None, 1), ("0", 1)])
def test_a_rank_that_the_stream_did_not_know_is_refused_and_the_stream_can_be_saved(
    join, monkeypatch, tmp_path, variable, rank
):
    if variable:
        monkeypatch.setenv("RANK", variable)
    with sample_stream(CountingEnv, num_workers=0) as stream:
        delivered = stream.next_batch().count
        join(rank)
        for use in (stream.next_batch, stream.broadcast_new_weights):
            with pytest.raises(OptionError, match=f"rank {rank} of 2.*init_process_group"):
                use()
        assert stream.stats()["num_steps_delivered"] == delivered
        stream.save(tmp_path / "stream.zip")


@pytest.mark.parametrize("options", [{"world_size": 1}, {"rank": 1, "world_size": 2}, {}])
def test_a_rank_that_was_given_or_set_by_the_launcher_goes_on(join, monkeypatch, options):
    if not options:
        monkeypatch.setenv("RANK", "1")
    with sample_stream(CountingEnv, num_workers=0, train_batch_size=50, **options) as stream:
        join(1)
        stream.broadcast_new_weights()
        assert stream.next_batch().count == 50
