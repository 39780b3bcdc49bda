"""The theory behind TRPO, on an MDP small enough to solve exactly.

``TRPO.train`` is given exact advantages, weighted so that its surrogate is the exact one. At every step the script
computes the true return, and the lower bound that the theory gives for it.
"""

import argparse
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_trust import TRPO

STATES, ACTIONS, GAMMA = 6, 3, 0.8


class MDP(gym.Env):
    """Random transitions and rewards, and a uniform first state. It is solved, and never stepped."""

    observation_space, action_space = gym.spaces.Discrete(STATES), gym.spaces.Discrete(ACTIONS)

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.transitions = rng.dirichlet(np.full(STATES, 0.3), (STATES, ACTIONS))
        self.rewards = rng.random((STATES, ACTIONS))

    def solve(self, policy):
        """The return η, the advantages A(s, a), and the discounted visits to each state."""
        resolvent = np.linalg.inv(np.eye(STATES) - GAMMA * np.einsum("sa,sat->st", policy, self.transitions))
        values = resolvent @ (policy * self.rewards).sum(1)
        return values.mean(), self.rewards + GAMMA * self.transitions @ values - values[:, None], resolvent.mean(0)


class Step(NamedTuple):
    before: float
    after: float
    identity: float
    """η(old) + the old advantages under the new policy and the new visits: exactly η(new)."""
    surrogate: float
    """The same with the old visits, which is all that data from the old policy can tell."""
    bound: float
    """The surrogate less C·max KL: never above η(new)."""


def probabilities(model):
    with th.no_grad():
        return model.policy.get_distribution(th.arange(STATES)).distribution.logits.double().softmax(1).numpy()


def improve(seed=0, steps=40, target_kl=0.005):
    mdp, pairs = MDP(seed), STATES * ACTIONS
    settings = {"textbook": True, "normalize_advantage": False, "n_critic_updates": 0, "cg_damping": 1e-3}
    model = TRPO("MlpPolicy", mdp, n_steps=4 * pairs, target_kl=target_kl, policy_kwargs={"net_arch": []}, **settings)
    model.set_logger(Logger(None, []))
    th.nn.init.zeros_(model.policy.action_net.weight)
    buffer = model.rollout_buffer
    states, actions = np.divmod(np.arange(model.n_steps) % pairs, ACTIONS)
    buffer.observations[:, 0, 0], buffer.actions[:, 0, 0] = states, actions
    for _ in range(steps):
        old = probabilities(model)
        before, advantages, visits = mdp.solve(old)
        buffer.advantages[:, 0] = (pairs * visits[:, None] * old * advantages)[states, actions]
        model.train()
        new = probabilities(model)
        after, _, new_visits = mdp.solve(new)
        gains = (new * advantages).sum(1)
        penalty = 4 * np.abs(advantages).max() * GAMMA / (1 - GAMMA) ** 2 * (old * np.log(old / new)).sum(1).max()
        yield Step(
            before, after, before + new_visits @ gains, before + visits @ gains, before + visits @ gains - penalty
        )


if __name__ == "__main__":
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="tabular_mdp.png")
    path = parser.parse_args().plot
    before, after, identity, surrogate, bound = np.array(list(improve())).T
    print(f"Return {before[0]:.3f} -> {after[-1]:.3f}; the smallest gain of a step is {(after - before).min():.2g}")
    print(f"The performance-difference identity holds to {np.abs(identity - after).max():.1e}")

    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes, updates = figure.add_subplot(xlabel="update", ylabel="return"), np.arange(1, len(after) + 1)
    axes.plot(updates, after, label="true return")
    axes.plot(updates, surrogate, ".", label="the surrogate's forecast")
    axes.plot(updates, bound, "--", label="guaranteed lower bound")
    axes.legend()
    figure.savefig(path, dpi=110)
    print(f"Plot: {path}")
