"""Clone a wholesaler's rule of thumb, and improve on it while staying close to it."""

import numpy as np
import torch as th
from inventory import Inventory
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_trust import TRPO


def operator(observation, rng):
    """Keeps about 60 pallets in stock or on their way, whatever the season and the price."""
    return int(np.clip(round((60 - observation[4:].sum()) / 4 + rng.normal()), 0, 6))


def clone(policy, seed):
    env, rng, seen = Inventory(), np.random.default_rng(seed), []
    observation, _ = env.reset(seed=seed)
    for _ in range(10 * env.DAYS):
        seen.append((observation, operator(observation, rng)))
        observation, _, ended, _, _ = env.step(seen[-1][1])
        observation = env.reset()[0] if ended else observation
    observations, actions = (th.as_tensor(np.array(column)) for column in zip(*seen, strict=True))
    mean, spread, first = observations.mean(0), observations.std(0), policy.mlp_extractor.policy_net[0]
    optimizer = th.optim.Adam(policy.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        (-policy.get_distribution((observations - mean) / spread).log_prob(actions).mean()).backward()
        optimizer.step()
    first.weight.data /= spread  # So that the policy takes raw observations.
    first.bias.data -= first.weight.data @ mean


if __name__ == "__main__":
    cloned = TRPO("MlpPolicy", Inventory(), seed=0, device="cpu")
    clone(cloned.policy, seed=0)
    model = TRPO("MlpPolicy", Inventory(), reference_policy=cloned, reference_kl=1.0, seed=0)
    model.set_parameters(cloned.get_parameters())
    for steps in (0, 1024, 1024, 2048, 4096, 8192, 16384, 32768):
        model.learn(steps, reset_num_timesteps=False)
        env = Monitor(Inventory())
        env.reset(seed=1)
        profit, _ = evaluate_policy(model, env, 20, deterministic=False)
        kl = model.logger.name_to_value["train/reference_kl"]
        print(f"After {model.num_timesteps:6} steps: ${profit:9,.0f} a year, at a KL of {kl:.3f} from the clone")
