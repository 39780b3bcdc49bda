"""Run by ``test_devices`` in a process of its own: ``python -m tests.devices.check NAME``."""

import io
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from tests.devices.simulated import DEVICE, READS
from tests.step.test_limits import Costly
from tests.step.test_objectives import entropy
from tests.support import OBSERVATIONS, Toy, collect, extractor, log, make, weights

IMAGES = {"policy": "CnnPolicy", "observation": spaces.Box(0, 255, (2, 36, 36), np.uint8)}
IMAGES |= {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}}}
HYBRID = spaces.Dict(kind=spaces.Discrete(3), amount=spaces.Box(-1, 1, (2,)))
NORMALIZING = extractor(lambda inputs, width: [nn.Linear(inputs, width), nn.BatchNorm1d(width)])


class Choosy(Toy):
    def step(self, action):
        return super().step(action["amount"])


def features():
    yield TRPO, {"head": "box", "momentum": 0.5, "objective_terms": {"own": entropy}}
    yield AdaptiveKLPPO, {"head": "sde_squashed", "clip_range": 0.2, "clip_range_vf": 1.0, "n_epochs": 2}
    yield NPG, {"head": "multi_discrete", "observation": OBSERVATIONS["dict"], "policy": "MaskableMultiInputPolicy"}
    yield TRPO, {"head": "multi_binary", "policy_kwargs": {"features_extractor_class": NORMALIZING}}
    yield TRPO, {"policy": "MaskableMlpLstmPolicy", "n_envs": 2, "n_steps": 16}
    yield TRPO, IMAGES | {"sub_sampling_factor": 2, "layerwise": True}
    yield NPG, {"env": Choosy(action_space=HYBRID)}
    for cls in (TRPO, AdaptiveKLPPO):
        yield cls, {"env": Costly(), "cost_limit": 1, "reference_policy": make(device="cpu"), "reference_kl": 1}


def agreement():
    """Every feature trains, predicts, saves and loads on the device, and takes the steps that it takes on the CPU."""
    for (cls, kwargs), (_, again) in zip(features(), features(), strict=True):
        short = {"n_steps": 32} | (
            {"n_epochs": 1} if cls is AdaptiveKLPPO else {"n_critic_updates": 1, "cg_max_steps": 2}
        )
        there = make(cls, device=DEVICE, **short | kwargs).learn(64)
        here = make(cls, device="cpu", fast_path=False, **short | again).learn(64)
        assert there.policy.device == DEVICE and log(there, "kl_divergence_loss") > 0
        th.testing.assert_close(
            weights(there), weights(here), rtol=1e-2, atol=2e-3, msg=lambda x, k=kwargs: f"{k}: {x}"
        )
        observation, file = there.observation_space.sample(), io.BytesIO()
        there.predict(observation)
        there.save(file)
        file.seek(0)
        th.testing.assert_close(weights(cls.load(file, device="cpu")), weights(there), rtol=0, atol=0)
        file.seek(0)
        assert cls.load(file, there.env, device=DEVICE).learn(1).policy.device == DEVICE


def reads():
    """An update waits for the device a fixed number of times, however many minibatches and solver steps it has."""
    for cls, few, many in (
        (TRPO, {"n_critic_updates": 1, "cg_max_steps": 2}, {"n_critic_updates": 2, "cg_max_steps": 5}),
        (AdaptiveKLPPO, {"n_epochs": 1}, {"n_epochs": 2}),
    ):
        for kwargs in ({"head": "box"}, IMAGES, {"policy": "MlpLstmPolicy"}):
            counts = []
            for effort in (few, many):
                model = collect(make(cls, device=DEVICE, n_envs=4, n_steps=8, **kwargs, **effort).learn(32))
                READS.clear()
                model.train()
                counts.append(READS.total() - log(model, "backtracks"))
            assert 0 < counts[0] == counts[1] <= 30, (cls, kwargs, counts, READS)
            print(cls.__name__, kwargs.get("policy", "MlpPolicy"), counts[0])


def failure():
    """A gradient that is not finite is named, although no norm is read."""
    model = collect(make(AdaptiveKLPPO, device=DEVICE))
    model.policy.action_net.bias.register_hook(lambda gradient: gradient * np.nan)
    before = weights(model)
    with pytest.raises(ValueError, match=r"Non-finite gradient of the policy loss in action_net\.bias\."):
        model.train()
    th.testing.assert_close(weights(model), before, rtol=0, atol=0)


if __name__ == "__main__":
    th.set_num_threads(1)
    globals()[sys.argv[1]]()
