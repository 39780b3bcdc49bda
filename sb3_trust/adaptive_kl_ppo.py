"""PPO with a KL penalty."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_trust import arguments as rules
from sb3_trust import defaults
from sb3_trust.algorithm import TrustRegionAlgorithm
from sb3_trust.arguments import Auto
from sb3_trust.networks.autograd import AutogradNetwork
from sb3_trust.networks.network import AddGradient
from sb3_trust.networks.parameters import Checkpoint
from sb3_trust.optim import coefficient_factor, scale_within
from sb3_trust.step.constraints import ceilings, multipliers
from sb3_trust.step.critic import ValueLoss
from sb3_trust.step.descent import descend
from sb3_trust.step.objectives import Divergence, Surrogate
from sb3_trust.step.region import Ceilings, Move, TrustRegion
from sb3_trust.step.update import Update

KL_COEF_BOUNDS = (1e-3, 1e4)
LEARNING_RATE_FACTOR_BOUNDS = (1e-3, 1e2)


@rules.declared
@dataclass(eq=False, repr=False)
class AdaptiveKLPPO(TrustRegionAlgorithm):
    """PPO with an adaptive KL penalty (Schulman et al., 2017, section 4).

    Minibatch epochs maximize L − β·KL, with the exact KL to the policy that collected the rollout. After each
    rollout β is doubled if the KL was well over ``target_kl``, and halved if it was well under.
    """

    _update_state: ClassVar[tuple[str, ...]] = (*TrustRegionAlgorithm._update_state, "kl_coef", "_learning_rate_factor")

    n_epochs: Annotated[
        int | Auto,
        rules.integer(1),
        "Passes over each rollout. None is 6, or 2 for images (4 with an LSTM); under `textbook` it is 10. On a"
        " replay, the critic takes at least 12.",
    ] = None
    _: KW_ONLY
    kl_coef: Annotated[float, rules.NON_NEGATIVE, "β, the weight of the KL penalty. 0 turns the penalty off."] = 1.0
    adapt_kl_coef: Annotated[bool, rules.BOOLEAN, "Move `kl_coef` to meet `target_kl`. False keeps it fixed."] = True
    adapt_learning_rate: Annotated[
        bool, rules.BOOLEAN, "Move a factor on `learning_rate` to meet `target_kl`, by the inverse rule."
    ] = False
    max_kl_factor: Annotated[
        float | Auto,
        rules.AT_LEAST_ONE,
        "While anything adapts, an update whose measured KL is over this many times `target_kl` is shortened. None "
        "is 3, or inf under `textbook`.",
    ] = None
    max_ratio: Annotated[
        float | Auto,
        rules.AT_LEAST_ONE,
        "Above this probability ratio the surrogate grows only logarithmically, so that one sample's gain cannot "
        "outweigh the KL penalty. None is 1.5, or inf with `clip_range` or under `textbook`.",
    ] = None
    clip_range: Annotated[
        float | Schedule | None, rules.or_schedule(rules.POSITIVE), "PPO's clipping of the ratio. None is off."
    ] = None
    clip_range_vf: Annotated[
        float | Schedule | None,
        rules.or_schedule(rules.POSITIVE),
        "PPO's clipping of the value, in the reward's units. None is off.",
    ] = None
    vf_coef: Annotated[
        float,
        rules.NON_NEGATIVE,
        "The weight of the value loss. It has no effect on a replay, where the critic is fitted apart.",
    ] = 0.5
    max_grad_norm: Annotated[float, rules.POSITIVE_OR_INF, "Longer gradients are scaled down to this norm."] = 0.5

    def __post_init__(self, _init_setup_model: bool) -> None:
        self._learning_rate_factor = 1.0
        super().__post_init__(_init_setup_model)

    def _resolve_arguments(self) -> None:
        super()._resolve_arguments()
        for name in ("clip_range", "clip_range_vf"):  # Scripts written for PPO call these.
            if getattr(self, name) is not None:
                setattr(self, name, FloatSchedule(getattr(self, name)))

    def _excluded_save_params(self) -> list[str]:
        # PPO cannot load a clip_range of None, and our default restores it.
        return super()._excluded_save_params() + ["clip_range"] * (self.clip_range is None)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        if self.adapt_learning_rate:
            for group in self.policy.optimizer.param_groups:
                group["lr"] *= self._learning_rate_factor

    def train(self) -> None:
        """One update, from the rollout in the buffer."""
        with self._all_or_nothing() as update:
            # Prepare: the old policy π_old, and the radius δ. New scales may use a quarter of δ.
            region = update.begin(self._network, self._radius())
            update.prepare()

            # Critic: on a replay, V is fitted first and gives the advantages. Otherwise it learns beside the actor.
            critic_epochs = max(self.n_epochs, defaults.CRITIC_EPOCHS)
            if update.recomputes:
                update.fit_critic(critic_epochs)
            constraints = self._build_objective(update, critic_epochs)

            # The actor's loss: −(L − β·KL). A constraint adds its term, times a multiplier.
            weights, share = multipliers(constraints, region, update.newest_weight) if constraints else ({}, 1.0)
            surrogate = Surrogate(region.rollout.columns["advantages"], self.max_ratio, self._current("clip_range"))
            objective = region.objective.having(surrogate=(1.0, surrogate), kl=(-self.kl_coef, Divergence()))
            objective, network, max_kl = objective.weighted(weights), region.network, self._max_kl(region)
            has_gradient = bool(network.actor_parameters) and region.world.any(objective.pulls())
            actor = network.actor_parameters if has_gradient and max_kl else []
            losses: dict[str, AddGradient] = {"policy loss": objective.add_loss_gradient} if actor else {}

            # The critic's loss, if it has not been fitted: vf_coef·(V − return)².
            returns, clip_vf = region.rollout.columns["returns"], self._current("clip_range_vf")
            value_loss = ValueLoss(network, returns, update.critic.unit, self.vf_coef, clip_vf)
            critic = [] if update.recomputes else network.critic_parameters
            if not update.recomputes:
                losses["value loss"] = value_loss.add_gradient
            if isinstance(network, AutogradNetwork):
                losses = network.jointly(losses)

            # Descend, for some epochs of minibatches.
            origin, coordinates = Checkpoint([*actor, *critic]), update.critic.coordinates
            minibatches = region.rollout.minibatches(network.chunk, self.batch_size, self.n_epochs)
            with self._rate_for(update):
                descend(network, [*actor, *critic], losses, minibatches, coordinates, self.max_grad_norm, region.world)

            # Measure: shorten a step that went too far, and set β for the next rollout.
            move = self._limit(region, origin, max_kl, ceilings(constraints))
            if not (actor and move.fraction):
                update.stay(has_gradient, "every trial step rejected")
            update.report(constraints)
            self._log_losses(update, surrogate, value_loss, move)
            if actor:
                self._adapt(move.proposed_kl, share * region.radius)
            self._n_updates += self.n_epochs

    @contextlib.contextmanager
    def _rate_for(self, update: Update) -> Iterator[None]:
        """Adam's noise alone has a KL that goes with the rate squared, so the actor's rate follows the radius."""
        group = self.policy.optimizer.param_groups[0]
        rate = group["lr"]
        is_ours = self.lr_schedule(self._current_progress_remaining) == self._chosen.get("learning_rate")
        if update.recomputes and is_ours and not (self.textbook or self.adapt_learning_rate):
            group["lr"] = rate * min(math.sqrt(update.region.radius / defaults.MINIBATCH_RADIUS), 1)
        try:
            yield
        finally:
            group["lr"] = rate

    def _max_kl(self, region: TrustRegion) -> float:
        adapting = self.adapt_learning_rate or (self.adapt_kl_coef and self.kl_coef > 0)
        return region.radii(self.max_kl_factor) if adapting else math.inf

    def _limit(self, region: TrustRegion, origin: Checkpoint, max_kl: float, ceilings: Ceilings) -> Move:
        """The critic keeps its fit, unless the actor reads its weights."""
        step, actor = origin.displacement(), set(region.network.actor_parameters)
        move = region.limit(origin, {p: change for p, change in step.items() if p in actor}, max_kl, ceilings)
        if move.fraction or origin.displacement():
            return move
        # The critic's fit moved the policy by itself, and the search undid everything. Shorten both together.
        return region.limit(origin, step, max_kl, ceilings)

    def _adapt(self, kl: float, target_kl: float) -> None:
        factor = coefficient_factor(kl, target_kl)
        if self.adapt_kl_coef and self.kl_coef > 0:
            self.kl_coef = scale_within(self.kl_coef, factor, KL_COEF_BOUNDS)
        if self.adapt_learning_rate:
            self._learning_rate_factor = scale_within(
                self._learning_rate_factor, 1 / factor, LEARNING_RATE_FACTOR_BOUNDS
            )

    def _log_losses(self, update: Update, surrogate: Surrogate, value_loss: ValueLoss, move: Move) -> None:
        log, position = update.log, update.region.position
        if not update.recomputes:
            log["value_loss"] = value_loss.mean(update.region.rollout, update.world)
        error = self.vf_coef * log["value_loss"] / value_loss.unit**2
        log |= {"loss": self.kl_coef * position.kl - position.objective + error}
        log |= {"kl_coef": self.kl_coef, "backtracks": move.backtracks}
        log |= {name: self._current(name) for name in ("clip_range", "clip_range_vf") if getattr(self, name)}
        if self.clip_range is not None:
            log["clip_fraction"] = float(update.world.mean(surrogate.clipped / max(surrogate.seen, 1)))
