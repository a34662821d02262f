"""`info_keys`, and the numbers of an episode's last step, from every kind of env."""

import enum
import logging
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

import headrace
from headrace import HeadraceError, RolloutWorker, sample_stream
from headrace.testing import CountingEnv, CountingPolicy
from tests.workers.multi_agent.support import STAYS, Comers, Turns

KEYS = {"cost": 0.0, "odd": -1, "won": False, "at": np.zeros(2, np.int32), "deep": {"t": 0}, "word": ""}


class Telling(CountingEnv):
    """It has one dict and one array for all its infos, and its reset gives values that no step does."""

    def __init__(self):
        super().__init__()
        self.info, self.at = {}, np.zeros(2, np.int64)

    def reset(self, **options):
        obs, _ = super().reset(**options)
        self.info.clear()
        self.at[:] = -9
        self.info.update(cost=-9.0, odd=-9, at=self.at, only_at_reset=1)
        return obs, self.info

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        t = int(obs[2])
        self.info.clear()
        self.at[:] = obs[1], t
        self.info.update(cost=t / 2, at=self.at, deep={"t": t}, word="w" * t, unasked=object)
        self.info.update({"odd": t} if t % 2 else {}, **{"won": terminated} if terminated or truncated else {})
        return obs, reward, terminated, truncated, self.info


class Copying(gymnasium.Wrapper):
    """A same-step AsyncVectorEnv keeps an env's own info across the reset, in a process where nothing can mend that."""

    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"at": info["at"].copy()}


class Native(VectorEnv):
    """No kin of Gymnasium's vector envs, though one does its work."""

    def __init__(self, mode):
        self.inner = SyncVectorEnv([lambda: Copying(Telling())] * 3, autoreset_mode=mode)
        for name in ("num_envs", "single_observation_space", "single_action_space", "autoreset_mode", "reset", "step"):
            setattr(self, name, getattr(self.inner, name))


class Curious(CountingPolicy):
    def compute_actions(self, obs, state, *, info, **options):
        return super().compute_actions(obs, state, **options)


def sync(mode):
    return SyncVectorEnv([Telling] * 3, autoreset_mode=mode)


KINDS = {
    "sync": sync,
    "async": lambda mode: AsyncVectorEnv([lambda: Copying(Telling())] * 2, autoreset_mode=mode, context="fork"),
    "wrapped": lambda mode: VectorWrapper(sync(mode)),
    "listed": lambda mode: DictInfoToList(SyncVectorEnv([lambda: Copying(Telling())] * 3, autoreset_mode=mode)),
    "native": Native,
}


def assert_told(rows):
    t, info, ends = rows["t"] + 1, rows["info"], rows["terminateds"] | rows["truncateds"]
    assert ends.any()
    assert info["cost"].tolist() == (t / 2).tolist()
    assert info["odd"].tolist() == np.where(t % 2, t, -1).tolist()
    assert info["won"].tolist() == rows["terminateds"].tolist()
    assert info["at"].tolist() == np.stack([rows["obs"][:, 1], t], axis=1).tolist()
    assert info["deep"]["t"].tolist() == t.tolist()
    assert info["word"].tolist() == ["w" * step for step in t]
    assert [info[key].dtype for key in ("cost", "odd", "won", "at")] == [np.float64, np.int64, bool, np.int32]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("policy", [CountingPolicy, Curious])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_holds_what_its_own_step_returned_and_an_episode_its_last_numbers(kind, mode, policy, caplog):
    options = {"num_workers": 0, "rollout_fragment_length": 7, "train_batch_size": 70}
    keys = KEYS | {"only_at_reset": 0}
    with sample_stream(partial(KINDS[kind], mode), policy, info_keys=keys, **options) as stream:
        for _ in range(3):
            assert_told(batch := stream.next_batch())
            assert not batch["info"]["only_at_reset"].any()
        episodes = stream.pop_episodes()
    assert len(episodes) > 20
    for episode in episodes:
        t = episode.length
        assert episode.info == {"cost": t / 2, "deep": {"t": t}, "word": "w" * t, "won": episode.terminated} | (
            {"odd": t} if t % 2 else {}
        )
        assert type(episode.info["won"]) is bool
    assert ["only_at_reset" in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_what_a_vector_wrapper_adds_counts_too(mode):
    with RolloutWorker(lambda: RecordEpisodeStatistics(sync(mode)), info_keys={"episode": {"l": 0}}) as worker:
        batch = worker.sample()
    assert batch["info"]["episode"]["l"].tolist() == np.where(batch.episode_ends(), batch["t"] + 1, 0).tolist()


def test_a_list_of_names_gives_float32_with_nan_in_the_gaps():
    with RolloutWorker(Telling, num_envs=2, info_keys=["odd"]) as worker:
        batch = worker.sample()
    assert batch["info"]["odd"].dtype == np.float32
    np.testing.assert_equal(batch["info"]["odd"], np.where(batch["t"] % 2, np.nan, batch["t"] + 1))


def test_without_info_keys_there_is_no_such_column_and_an_extra_may_have_its_name():
    class Informing(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            return *super().compute_actions(obs, state, **options)[:2], {"info": state}

    with RolloutWorker(Telling) as plain, RolloutWorker(Telling, Informing) as extra:
        assert "info" not in plain.sample()
        assert "info" in extra.sample()
    with RolloutWorker(Telling, Informing, info_keys=["cost"]) as both, pytest.raises(HeadraceError, match="'info'"):
        both.sample()


@pytest.mark.parametrize("env", [Telling, partial(Native, AutoresetMode.NEXT_STEP)])
@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"cost": 0}, r"info\['cost'\] holds \[0.5.*int64"),
        ({"odd": False}, r"info\['odd'\] holds"),
        ({"at": 0}, r"info\['at'\] has shape \(2,\)"),
        ({"cost": [0.0, 0.0]}, r"info\['cost'\] has shape \(\)"),
        (["word"], r"info\['word'\] holds \['w'"),
        (["deep"], r"info\['deep'\] holds"),
        ({"cost": ""}, r"info\['cost'\] holds"),
    ],
)
def test_a_value_that_would_be_cut_or_broadcast_is_refused(env, keys, said):
    with RolloutWorker(env, info_keys=keys) as worker, pytest.raises(headrace.BatchError, match=said):
        worker.sample()


@pytest.mark.parametrize("keys", ["cost", 3, [3], {"cost": None}, {"cost": {}}, {"cost": []}, {"cost": [[1], [1, 2]]}])
def test_a_bad_option_is_refused_at_once(keys):
    with pytest.raises(HeadraceError, match="info_keys"):
        sample_stream("CartPole-v1", info_keys=keys)


@pytest.mark.parametrize("write_episodes", [False, True])
def test_the_column_goes_through_replay_a_resume_and_a_recording(tmp_path, write_episodes):
    keys = {key: fill for key, fill in KEYS.items() if key != "word" or not write_episodes}
    options = {"num_workers": 0, "rollout_fragment_length": 20, "train_batch_size": 80, "info_keys": keys}
    options |= {"replay_proportion": 1, "replay_buffer_num_slots": 8}
    output = {"output": tmp_path / "steps", "output_write_episodes": write_episodes}

    def check(rows):
        assert_told(dict(rows) | {"info": {"word": np.array(["w" * (t + 1) for t in rows["t"]])} | rows["info"]})

    with sample_stream(Telling, **options, **output) as stream:
        batches = [stream.next_batch() for _ in range(4)]
        stream.save(tmp_path / "state.zip")
    with sample_stream(Telling, **options, resume_from=tmp_path / "state.zip") as stream:
        batches.append(stream.next_batch())
    with sample_stream(Telling, **options) as stream:
        assert stream.fill_replay(tmp_path / "steps")
        demonstrated = [stream.next_batch() for _ in range(2)][-1]
    assert batches[-1]["replayed"].any()
    assert (demonstrated["info"]["cost"] == demonstrated["rewards"] / 2).all()
    for batch in [*batches, headrace.SampleBatch.concat_samples(headrace.read_recording(tmp_path / "steps"))]:
        check(batch)


def test_each_agent_of_a_parallel_env_gets_its_own_info_and_padding_gets_none():
    with RolloutWorker(partial(Comers, STAYS), rollout_fragment_length=9, info_keys={"tick": -1}) as worker:
        batch = worker.sample()["default_policy"]
    assert not batch["valid"].all()
    assert batch["info"]["tick"].tolist() == np.where(batch["valid"], batch["obs"][:, 2] + 1, -1).tolist()


def test_an_agent_of_a_turn_based_env_gets_the_info_that_comes_with_its_reward():
    class Ticking(Turns):
        def select(self, agent):
            super().select(agent)
            self.infos[agent]["tick"] = self.tick

    with sample_stream(partial(Ticking, "abab"), num_workers=0, info_keys=["tick"]) as stream:
        batch = stream.next_batch()["default_policy"]
        assert stream.pop_episodes()[0].info == {"a": {"tick": 3}, "b": {"tick": 4}}
    valid = batch["valid"]
    assert batch["info"]["tick"][valid].tolist() == batch.next_obs()[valid, 2].tolist()


@pytest.mark.parametrize("open_on", [RolloutWorker, partial(sample_stream, num_workers=0)])
def test_a_key_that_never_appears_is_named_once_even_in_a_short_run(open_on, caplog):
    with open_on(partial(CountingEnv, 10**6), info_keys=["kost"]) as source:
        source.sample() if isinstance(source, RolloutWorker) else source.next_batch()
        assert not caplog.records
    assert [(record.levelno, "'kost'" in record.getMessage()) for record in caplog.records] == [(logging.WARNING, True)]


@pytest.mark.usefixtures("ray_cluster")
def test_all_workers_together_give_one_warning_and_none_for_a_key_that_one_of_them_sees(caplog):
    def make():
        return Telling() if headrace.worker_context().worker_index == 2 else CountingEnv()

    options = {"rollout_fragment_length": 10, "train_batch_size": 100, "deterministic": True, "seed": 0}
    with sample_stream(make, info_keys=["cost", "kost"], num_aggregation_workers=1, **options) as stream:
        for _ in range(5):
            stream.next_batch()
        assert ["'kost'" in record.getMessage() for record in caplog.records] == [True]
    assert len(caplog.records) == 1


class Biome(enum.StrEnum):
    CAVE = "cave"


class Named(CountingEnv):
    def step(self, action):
        info = {"level": "é" * 200, "log": "x" * 201, "biome": Biome.CAVE, "map": {"name": np.str_("")}}
        return *super().step(action)[:4], info | {"episode": {"r": "high"}}


@pytest.mark.parametrize(
    ("env", "env_stepping"),
    [
        (Named, "lockstep"),
        (Named, "threads"),
        (lambda: gymnasium.wrappers.vector.ClipReward(gymnasium.vector.SyncVectorEnv([Named]), 0, 99), "lockstep"),
    ],
)
def test_an_episode_keeps_the_short_strings_of_its_last_info_through_a_save(env, env_stepping, tmp_path):
    with sample_stream(env, num_workers=0, env_stepping=env_stepping) as stream:
        stream.next_batch()
        stream.save(tmp_path / "state")
    with sample_stream(env, num_workers=0, env_stepping=env_stepping, resume_from=tmp_path / "state") as stream:
        episode = stream.pop_episodes()[0]
    assert episode.info == {"level": "é" * 200, "biome": "cave", "map": {"name": ""}, "episode": {"r": "high"}}
    assert type(episode.info["biome"]) is str
    assert episode.episode_return == 15
