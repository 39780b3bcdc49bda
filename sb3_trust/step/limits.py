"""What ``cost_limit`` and ``reference_policy`` add to an update: terms to measure, and constraints on them."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th

from sb3_trust.networks.autograd import AutogradNetwork
from sb3_trust.networks.mlp.network import MlpNetwork
from sb3_trust.networks.mlp.view import recognize
from sb3_trust.networks.network import Findings, Network
from sb3_trust.rollout.data import Batch, Rollout
from sb3_trust.rollout.sums import discounted_sums
from sb3_trust.scaling.rewards import Rewards
from sb3_trust.step import prepare
from sb3_trust.step.constraints import Constraint, Constraints
from sb3_trust.step.costs import Budget
from sb3_trust.step.critic import Critic
from sb3_trust.step.objectives import ReferenceDivergence, Surrogate, Term
from sb3_trust.step.reference import reference_outputs
from sb3_trust.step.update import Update

AIM = 0.9
"""Steps aim at this share of `reference_kl`, since the next rollout visits other states."""


class Limits:
    """Add each limit, measure ``terms`` at the old policy, and then ask for the ``constraints``."""

    def __init__(self, update: Update) -> None:
        self._update = update
        self.terms: dict[str, tuple[float, Term]] = {}
        self._costs: dict[str, tuple[float, Budget, th.Tensor]] = {}
        self._reference: tuple[float, th.Tensor] | None = None

    def add_cost(self, key: str, limit: float, critic_policy: Any, epochs: int) -> None:
        """Fit the critic of ``info[key]`` as the reward's was fitted, and add the surrogate of its advantages."""
        update, name = self._update, f"cost {key}"
        if update.collected is None or update.replay is None or key not in update.collected.costs:
            raise ValueError(f"There are no costs {key!r} for this rollout: set `cost_limit` before it is collected.")
        costs, saved = update.collected.costs[key], update.statistics.get(name, {})
        sizes = Rewards(**saved.get("rewards", {})).observe(update.collected._replace(rewards=costs), update.world)
        findings = update.findings.setdefault(name, Findings()).about(critic_policy)
        rollout = replace(update.joined, masks=None)
        critic = Critic(name, self._network(critic_policy, rollout, findings))
        if update.model.standardize:
            largest = sizes.largest_value(update.model.gamma)
            critic, saved = prepare.standardize(
                critic, update.region, self._returns(critic, bool(saved)), saved, largest, findings, rollout
            )
        advantages = update.estimate(critic, epochs).advantages
        if not update.replay.rewards[name].any():
            advantages = th.zeros_like(advantages)
        budget = Budget(**saved.get("budget", {})).observe(
            costs, update.collected.dones, update.continues, update.world
        )
        update.statistics[name] = saved | {"rewards": vars(sizes)}
        advantages = update.weighted(advantages, centre=True, normalize=False)
        self.terms[name] = 0.0, Surrogate(advantages)
        self._costs[key] = limit, budget, advantages[update.region.rollout.first :]

    def _network(self, policy: Any, rollout: Rollout, findings: Findings) -> Network:
        if "mlp" not in findings:
            findings["mlp"] = recognize(policy) if self._update.model.fast_path else None
        if findings["mlp"] and findings["mlp"].flat:
            return MlpNetwork(findings["mlp"])
        return AutogradNetwork(policy, rollout, self._update.world, findings)

    def _returns(self, critic: Critic, trained: bool) -> dict[str, th.Tensor]:
        """The values and λ-returns of the newest rollout, before the fit."""
        replay, rollout, model = self._update.replay, self._update.joined, self._update.model
        assert replay is not None
        values = critic.values(rollout, rollout.first) * trained
        errors = replay.errors(replay.rewards[critic.name], np.pad(values, (rollout.first, 0)), model.gamma)[
            replay.first :
        ]
        advantages = discounted_sums(errors, model.gamma * model.gae_lambda * ~replay.arrays["dones"][replay.first :])
        own = values[: rollout.size]
        return {"values": th.from_numpy(own), "returns": th.from_numpy(own + advantages.ravel())}

    def add_reference(self, policy: Any, limit: float | None) -> None:
        update, region, buffer = self._update, self._update.region, self._update.model.rollout_buffer
        if region.rollout.device.type != "cpu":
            policy = copy.deepcopy(policy).to(region.rollout.device)
        states = update.statistics.get("reference states") if update.continues else None
        outputs, update.statistics["reference states"] = reference_outputs(policy, region, buffer, states)

        def reference(batch: Batch) -> th.Tensor:
            return batch.take(outputs)

        self.terms["reference_kl"] = 0.0, ReferenceDivergence(reference)
        update.statistics.pop("reference kl", None)
        if limit is not None:
            first = region.rollout.first
            theirs = region.network.family.log_prob(outputs[first:].double(), region.old.actions[first:])
            log_ratios = (region.old.log_probs[first:] - theirs).clamp(-20, 20).float()
            self._reference = limit, update.newest_weight * log_ratios

    def constraints(self) -> Constraints:
        update, region, found = self._update, self._update.region, dict[str, Constraint]()
        radius = region.radius
        for key, (limit, budget, advantages) in self._costs.items():
            name = f"cost {key}"
            budget, found[name] = budget.steer(limit, advantages, region.start.terms[name])
            if not found[name].recovering:  # Where predictions hold the cost badly, shorter steps must.
                radius = min(radius, region.radius * (1 - 0.75 * budget.pressure))
            update.statistics[name] = update.statistics[name] | {"budget": vars(budget)}
            update.log |= {f"{key}_episode_mean": budget.mean_episode_cost(), f"{key}_limit": limit}
        if self._reference is not None:
            limit, advantages = self._reference
            ceiling = max(limit, region.start.terms["reference_kl"])
            if region.position.terms["reference_kl"] > ceiling or 4 * region.position.kl > limit:
                region.stay()  # Preparing the weights has used up room that the limit does not leave.
            kl = update.statistics["reference kl"] = region.position.terms["reference_kl"]
            radius = min(radius, max(limit, kl) / 2)
            # To second order, a step changes this KL by its gradient times the step, plus the step's own KL.
            found["reference_kl"] = Constraint(AIM * limit - kl - radius, 1.0, ceiling, kl > limit, advantages)
            update.log["reference_kl_limit"] = limit
        region.narrow(radius)
        return found
