import numpy as np
import pytest

from headrace import HeadraceError, SampleBatch
from tests.support import assert_same, parts


@pytest.fixture
def batch():
    columns = {
        "obs": {"x": np.array([10, 11, 20, 30, 31, 32])},
        "terminateds": np.array([0, 1, 0, 0, 0, 0], bool),
        "truncateds": np.array([0, 0, 0, 0, 0, 1], bool),
    }
    return SampleBatch(
        columns, unroll_length=3, bootstrap_obs={"x": [21, 0]}, final_obs={"x": [12, 33]}, initial_state=([1, 2],)
    )


def test_next_obs_is_each_rows_true_successor(batch):
    assert batch.next_obs()["x"].tolist() == [11, 12, 21, 31, 32, 33]


@pytest.mark.parametrize(("method", "shape"), [("unrolls", (2, 3)), ("time_major", (3, 2))])
def test_views_share_memory_and_index_the_final_observations(batch, method, shape):
    view = getattr(batch, method)()
    assert view["obs"]["x"].shape == shape
    assert np.shares_memory(view["obs"]["x"], batch["obs"]["x"])
    assert view["obs"]["x"][view["final_index"]].tolist() == [11, 32]
    assert view["final_obs"]["x"].tolist() == [12, 33]


def test_it_is_a_mapping_that_knows_its_count_and_names_while_compressed(batch):
    assert not isinstance(batch, dict)
    assert batch.compress() is batch
    assert (batch.count, len(batch), "obs" in batch, batch.is_compressed) == (6, 3, True, True)
    batch["extra"] = np.zeros(6)
    del batch["truncateds"]
    assert set(batch) == {"obs", "terminateds", "extra"}


def test_a_copy_shares_nothing(batch):
    twin = batch.copy()
    twin["obs"]["x"][:] = twin.bootstrap_obs["x"][:] = 0
    assert (batch["obs"]["x"][0], batch.bootstrap_obs["x"][0]) == (10, 21)


def test_concatenation_keeps_every_part(batch):
    joined = SampleBatch.concat_samples([batch, SampleBatch({}), batch.copy().compress()])
    assert (joined.count, joined.unroll_length) == (12, 3)
    assert joined.next_obs()["x"].tolist() == [11, 12, 21, 31, 32, 33] * 2
    assert joined.initial_state[0].tolist() == [1, 2, 1, 2]
    assert_same(parts(SampleBatch.concat_samples([batch])), parts(batch))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SampleBatch({"a": np.zeros(3), "b": np.zeros(4)}), "'b' has 4 rows"),
        (lambda: SampleBatch({"a": [[1], [1, 2]]}), "'a' is ragged"),
        (lambda: SampleBatch({"a": 3}), "'a' is the single value"),
        (lambda: SampleBatch({"a": np.zeros(4)}, unroll_length=3), "does not divide"),
        (lambda: SampleBatch({"a": np.zeros(4)}, unroll_length=2, bootstrap_obs=np.zeros(3)), "bootstrap_obs"),
        (lambda: SampleBatch({"terminateds": [True]}, final_obs=np.zeros(2)), "final_obs"),
        (lambda: SampleBatch({"a": np.zeros(4)}).time_major(), "flat"),
        (lambda: SampleBatch({"obs": np.zeros(4)}).next_obs(), "bootstrap_obs"),
        (lambda: SampleBatch({"a": np.zeros(4)}).update(b=np.zeros(2)), "'b' has 2 rows"),
        (lambda: SampleBatch.concat_samples([SampleBatch({"a": [1]}), SampleBatch({"a": [1.0]})]), "'a' has rows of"),
    ],
)
def test_columns_that_do_not_fit_are_named(make, message):
    with pytest.raises(HeadraceError, match=message):
        make()


def test_only_sample_batches_are_joined():
    with pytest.raises(ValueError, match="was given a dict"):
        SampleBatch.concat_samples([{"obs": np.zeros(2)}])
