"""What a module drew or was given outside its weights is the same in its workers, checkpoints and spills."""

import random

import numpy as np
import pytest

import headrace

torch = pytest.importorskip("torch")
TorchPolicy = headrace.TorchPolicy
SPACES = headrace.env_spaces("CartPole-v1")
OBS = torch.linspace(-1, 1, 12).reshape(3, 4)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 2)
        self.temperature = 1.0

    def forward(self, obs):
        return self.head(obs) / self.temperature


class DrawsNumbers(Plain):
    def __init__(self):
        super().__init__()
        self.shift = (9 * torch.randn(4)).tolist()
        self.scale = 50 * random.random()

    def forward(self, obs):
        return super().forward(self.scale * obs + torch.tensor(self.shift))


class DrawsArrays(Plain):
    def __init__(self):
        super().__init__()
        self.projections = [9 * torch.randn(4, 4) for _ in range(2)]
        self.shifts = {"obs": np.random.default_rng().normal(size=4).astype(np.float32)}
        self.decayed = list(self.head.parameters())

    def forward(self, obs):
        return super().forward(obs @ self.projections[1] + torch.as_tensor(self.shifts["obs"]))


def assert_acted_as(policy, batch):
    logp = policy.evaluate(batch).logp.detach()
    np.testing.assert_allclose(logp, batch.time_major()["action_logp"], atol=1e-4)


@pytest.mark.parametrize("module_class", [DrawsNumbers, DrawsArrays])
def test_what_a_constructor_drew_reaches_workers_checkpoints_and_spills(module_class, tmp_path):
    config = {"module_class": module_class}
    with headrace.sample_stream("CartPole-v1", TorchPolicy, num_workers=0, policy_config=config) as stream:
        policy = stream.workers.local_worker().policy
        assert_acted_as(policy, stream.next_batch())
    headrace.save_policies(tmp_path, {"main": policy})
    loaded = headrace.load_policies_from_checkpoint(tmp_path, policy_classes=[module_class])["main"]
    assert torch.equal(loaded.module(OBS), policy.module(OBS))
    with headrace.PolicyMap(capacity=1) as league:
        before = league.create_policy("first", TorchPolicy, *SPACES, config).module(OBS).detach()
        for name in ("second", "third"):
            league.create_policy(name, headrace.MLPPolicy, *SPACES)
        assert league.peek("first") is None
        assert torch.equal(league["first"].module(OBS), before)


def test_a_module_that_draws_nothing_is_saved_as_its_weights_and_the_generators_do_not_move(tmp_path):
    class Fresh(Plain):
        pass

    policy = TorchPolicy(*SPACES, {"module_class": Fresh})
    before = torch.get_rng_state()
    with headrace.PolicyMap() as league:
        league["main"] = policy
        assert list(league.state_of("main")) == list(policy.get_weights())
    assert torch.equal(torch.get_rng_state(), before)


def test_a_factory_may_give_each_worker_its_own_temperature():
    def make(observation_space, action_space, config):
        policy = TorchPolicy(observation_space, action_space, {"module_class": Plain})
        policy.module.temperature = 1e9 if config["worker_index"] else 0.01
        return policy

    with headrace.sample_stream("CartPole-v1", make, num_workers=0, broadcast_interval=1) as stream:
        batches = [stream.next_batch() for _ in range(2)]
    np.testing.assert_allclose(batches[-1]["action_logp"], np.log(0.5), atol=1e-5)


def test_a_policy_map_takes_no_uri_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(headrace.StorageError, match="must be local") as caught:
        headrace.PolicyMap(path="s3://key:hunter2@bucket/league")
    assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())
