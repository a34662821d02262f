"""A float that the learner sets on its module, such as an annealed temperature, follows the weights."""

import headrace
from tests.policies.test_module_attributes import SPACES, Plain, TorchPolicy, assert_acted_as


def test_a_temperature_follows_each_broadcast_also_back_to_its_first_value():
    policy = TorchPolicy(*SPACES, {"module_class": Plain})
    with headrace.sample_stream("CartPole-v1", policy, num_workers=0, train_batch_size=50) as stream:
        for temperature in (0.05, policy.module.temperature):
            policy.module.temperature = temperature
            stream.broadcast_new_weights()
            batches = [stream.next_batch() for _ in range(4)]
            assert_acted_as(policy, batches[-1])
