"""The stages of an update that all three algorithms share. Each ``train`` calls them in order."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn.functional import pad

from sb3_trust.compat.untrained import has_only_its_actor_trained
from sb3_trust.defaults import Preset, entropy_hold, fading, preset
from sb3_trust.distributed.world import World
from sb3_trust.networks.mlp.network import MlpNetwork
from sb3_trust.networks.network import Findings
from sb3_trust.rollout import buffers
from sb3_trust.rollout.buffers import Collected
from sb3_trust.rollout.replay import Replay
from sb3_trust.rollout.sequences import Sequences
from sb3_trust.scaling.rewards import Rewards
from sb3_trust.step import prepare
from sb3_trust.step.constraints import Constraints
from sb3_trust.step.critic import Critic, estimate
from sb3_trust.step.exploring import entropy_share, gaussian_reserve, only_charges_for_effort
from sb3_trust.step.objectives import Surrogate, Term, entropy_term, users_term
from sb3_trust.step.pace import Pace
from sb3_trust.step.region import TrustRegion

MAX_WEIGHT = 2.0
"""The largest importance weight of a reused sample."""
FADING = 0.84
"""How much a rollout counts, against the one after it."""
EFFORT_UPDATES = 100
"""For how long a reward that only charges for effort is taken to hide a goal. After that, doing nothing is right."""
WARM_UP = 10
"""The updates over which the radius opens, when a trained actor begins with an untrained critic."""


@dataclass
class Update:
    """It reads the model's public attributes, and changes only the policy's weights and the buffer's advantages.

    The model takes ``statistics``, ``replay`` and ``log`` from it once the update has succeeded.
    """

    model: Any
    world: World
    findings: Findings
    statistics: dict[str, Any]
    replay: Replay | None
    collected: Collected | None
    """None if the buffer was not filled by our collector."""
    tried_noise: bool
    continues: bool
    """False if the environments were reset before this rollout."""
    n_rollouts: int
    """How many updates the run has had."""
    log: dict[str, Any] = field(default_factory=dict)
    heads_outwards: bool = False
    newest_weight: float = 1.0
    """The importance weight that all of the newest samples have."""

    @property
    def preset(self) -> Preset:
        return preset(self.model.textbook)

    def begin(self, network_for: Any, radius: float) -> TrustRegion:
        """Read the buffer, and take the policy as it is for π_old. No weight changes."""
        model, buffer, self.statistics = self.model, self.model.rollout_buffer, dict(self.statistics)
        as_collected = self.collected is not None and self.collected.describes(buffer)
        rewards = Rewards(**self.statistics.get("rewards", {}))
        self.rewards = rewards.observe(self.collected if as_collected else None, self.world)
        self.statistics["rewards"] = vars(self.rewards)

        rollout = self.newest = buffers.read(buffer, model.device)
        self.recomputes = (
            bool(model.n_critic_rollouts) and self.rewards.are_known and not isinstance(rollout, Sequences)
        )
        """Whether the advantages are ours to compute again. If not, the buffer's are taken as they are."""
        earlier, self.replay = self.replay, None
        if self.collected and (self.recomputes or self.collected.costs):
            self.replay = Replay.of(buffer, self.collected).after(earlier, model.n_critic_rollouts * self.recomputes)
            self.joined = self.replay.rollout(rollout, model.n_actor_rollouts)
            rollout = self.joined if self.recomputes else rollout

        self.episode_length = self._measure_episodes() if self.recomputes else 0.0
        network = network_for(rollout)
        acted = self.collected.acted if self.collected and rollout is self.newest else None
        self.after_extractor = acted.network(model.policy, rollout) if acted else None
        self.region = region = TrustRegion(network, rollout, radius * self._opening(), self.world, self.after_extractor)
        self.critic = Critic("reward", network)
        if self.replay:
            now = region.old.log_probs.cpu().numpy()
            drawn_with = self.replay.note("log_probs", now[rollout.first :])
            self.ratios = np.exp(np.minimum(now.reshape(drawn_with.shape) - drawn_with, 10))
        return region

    def _measure_episodes(self) -> float:
        """The steps for each episode that ended, over about the last ten episodes."""
        assert self.collected is not None
        dones, (steps, ends) = self.collected.dones, self.statistics.get("episodes", (0, 0))
        new_ends = float(self.world.mean(th.tensor(float(dones.sum()))))
        fading = 0.9**new_ends
        steps, ends = self.statistics["episodes"] = fading * steps + dones.size, fading * ends + new_ends
        return steps / (ends or dones.shape[1])

    def _opening(self) -> float:
        if "warm-up" not in self.statistics:
            waits = self.preset.is_patient and has_only_its_actor_trained(self.model.policy)
            self.statistics["warm-up"] = 0 if waits else WARM_UP
        self.statistics["warm-up"] = min(self.statistics["warm-up"] + 1, WARM_UP)
        return (self.statistics["warm-up"] / WARM_UP) ** 2

    def prepare(self) -> None:
        """Choose the coordinates. New scales and running statistics may move the policy by a quarter of δ."""
        if self.model.standardize:
            largest_value = self.rewards.largest_value(self.model.gamma)
            self.critic, self.statistics = prepare.standardize(
                self.critic, self.region, self.newest.columns, self.statistics, largest_value, self.findings
            )
        if not isinstance(self.region.network, MlpNetwork):
            prepare.refresh_running_statistics(self.region)

    def fit_critic(self, epochs: int) -> None:
        """Fit V: to the buffer's returns, or else on the last rollouts, after which it gives new advantages."""
        region, columns = self.region, self.region.rollout.columns
        with prepare.confined_critic(region):
            if self.recomputes:
                # Equal rewards leave little to learn but the values' level.
                columns["advantages"], values, loss = self.estimate(
                    self.critic, epochs if self.rewards.has_signal else min(epochs, 1)
                )
                columns["returns"] = columns["advantages"] + values
                buffers.write(self.model.rollout_buffer, *map(region.rollout.newest, ("advantages", "returns")))
            else:
                critic, rest = self.critic, self.after_extractor
                if rest and rest.shared and rest.critic_parameters and not region.position.kl:
                    critic = critic._replace(network=rest)  # The features are still those that the policy acted on.
                minibatches = region.rollout.minibatches(critic.network.chunk, self.model.batch_size, epochs)
                loss = critic.fit(region.rollout, columns["returns"], minibatches, self.world)
        self.log["value_loss"] = loss

    def estimate(self, critic: Critic, epochs: int) -> Any:
        model = self.model
        settings = model.gamma, model.gae_lambda, epochs, model.batch_size
        assert self.replay is not None
        return estimate(critic, self.replay, self.joined, self.ratios, *settings, self.world)

    def weighted(self, advantages: th.Tensor, centre: bool, normalize: bool) -> th.Tensor:
        """Advantages as a surrogate takes them: times each sample's importance weight, which add up to one rollout."""
        rollout, advantages = self.region.rollout, advantages.double()
        weights = pad(advantages.new_ones(rollout.size), (rollout.first, 0))
        if rollout.reused:
            ages = (np.arange(len(weights))[::-1] // rollout.size)[-rollout.reused - rollout.size :]
            own = np.minimum(self.ratios.ravel()[-len(ages) :], MAX_WEIGHT) * FADING**ages
            weights[-len(ages) :] = th.as_tensor(own * rollout.size / own.sum())
            self.newest_weight = float(rollout.size / own.sum())
        if centre:
            advantages = advantages - self.world.mean(weights @ advantages / rollout.size)
        if normalize:
            spread = math.sqrt(self.world.mean(weights @ advantages.square() / rollout.size))
            advantages = advantages / (spread or math.inf)
        return (weights * advantages).float()

    def objective(self, ent_coef: float | None) -> dict[str, tuple[float, Term]]:
        """The terms to maximize, with their weights: L, the entropy, and any of the user's. None is our ``ent_coef``.

        Our defaults add a Gaussian policy's reserve, and replace the advantages where the rewards leave it stuck.
        """
        region, model, columns = self.region, self.model, self.region.rollout.columns
        advantages, normalize = columns["advantages"], model.normalize_advantage
        if self.replay and self.recomputes and self.preset.is_patient and self._is_stuck(self.replay):
            outwards = th.as_tensor(self.replay.outwardness(region.rollout).ravel(), device=advantages.device)
            self.heads_outwards = self.world.any(bool(outwards.any()))
            advantages = outwards if self.heads_outwards else advantages
        advantages = self.weighted(advantages, normalize, normalize)
        columns["advantages"] = th.zeros_like(advantages) if self._silence() else advantages
        explores = normalize and self.rewards.has_signal and not self.tried_noise
        if ent_coef is None:
            ent_coef = entropy_hold(entropy_share(region), self.n_rollouts, model.action_space) if explores else 0.0
        self.log["ent_coef"] = ent_coef
        terms: dict[str, tuple[float, Term]] = {
            "surrogate": (1.0, Surrogate(columns["advantages"])),
            "entropy": (ent_coef, entropy_term(region.network.calls, ent_coef)),
        }
        pull = self.preset.noise_pull * fading(self.n_rollouts) if explores and self.recomputes else 0.0
        if pull and (reserve := gaussian_reserve(region, pull, self.statistics)):
            terms["reserve"] = 1.0, reserve
        for name, function in (model.objective_terms or {}).items():
            terms[f"term_{name}"] = 1.0, users_term(name, function, region.network.calls, region.old)
        return terms

    def _is_stuck(self, replay: Replay) -> bool:
        """Whether no episode finds a way out, and the rewards only charge for time, or early in a run for effort."""
        if not self.rewards.has_signal:
            return self.rewards.last is not None and self.rewards.last < 0
        space, early = self.model.action_space, self.n_rollouts < EFFORT_UPDATES
        return early and isinstance(space, spaces.Box) and only_charges_for_effort(replay, space, self.world)

    def _silence(self) -> str | None:
        """Why the advantages count as 0, if they do."""
        if self.tried_noise:
            return "choosing the noise"
        waits = self.preset.is_patient and not self.rewards.has_signal and not self.heads_outwards
        return "no reward signal" if waits else None

    def follow_pace(self) -> None:
        """Narrow the radius where the returns have stopped rising."""
        if self.collected is None or not self.recomputes:
            return
        wrapper, dones = self.model.get_vec_normalize_env(), self.collected.dones
        raw: Any = np.asarray if wrapper is None else wrapper.unnormalize_reward
        pace, rewards = Pace(**self.statistics.get("pace", {}) if self.n_rollouts else {}), raw(self.collected.rewards)
        if not self.rewards.has_signal:
            self.statistics["pace"] = vars(pace.skip(rewards, dones, self.continues))
            return
        spread = math.sqrt(self.world.moments(self.region.rollout.newest("advantages"))[1])
        pace = pace.observe(rewards, dones, self.continues, float(raw(spread)), self.world)
        self.statistics["pace"] = vars(pace)
        self.region.narrow(pace.share() * self.region.radius)

    def stay(self, has_gradient: bool, reason: str) -> None:
        """Take no step, and say why. ``reason`` serves if there was a gradient and a radius."""
        self.region.stay()
        if not has_gradient:
            reason = self._silence() or "zero gradient"
        self.log["no_step_reason"] = reason if self.region.radius or not has_gradient else "zero radius"

    def report(self, constraints: Constraints) -> None:
        """Log where the policy was last measured, which is where the update leaves it."""
        position, rollout, policy = self.region.position, self.region.rollout, self.model.policy
        if position.kl:
            self.statistics["started"] = True
        if self.tried_noise:
            self.replay = None
        returns, values = rollout.newest("returns"), rollout.newest("values")
        variance, error = (self.world.moments(x)[1] for x in (returns, returns - values))
        terms = position.terms
        self.log |= {name: value for name, value in terms.items() if name.startswith(("term_", "reference_"))} | {
            "target_kl": self.region.radius,
            "kl_divergence_loss": position.kl,
            "max_state_kl": position.max_state_kl,
            "approx_kl": position.approx_kl,
            "effective_sample_size": position.effective_samples,
            "policy_objective": terms["surrogate"],
            "policy_gradient_loss": -terms["surrogate"],
            "entropy": terms["entropy"],
            "entropy_loss": -terms["entropy"],
            "explained_variance": 1 - error / variance if variance else math.nan,
            "learning_rate": float(policy.optimizer.param_groups[0]["lr"]),
            "gamma": self.model.gamma,
            "fast_path": int(isinstance(self.region.network, MlpNetwork)),
        }
        if constraints:
            self.log["is_recovery"] = float(any(each.recovering for each in constraints.values()))
        if isinstance(getattr(policy, "log_std", None), th.Tensor):
            self.log["std"] = policy.log_std.exp().mean().item()
