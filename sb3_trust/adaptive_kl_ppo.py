"""PPO with a KL penalty."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_trust import arguments as rules
from sb3_trust.arguments import Auto, current
from sb3_trust.base import TrustRegionAlgorithm
from sb3_trust.optim import coefficient_factor, scale_within
from sb3_trust.policy.descent import Loss, PenalizedLoss, ValueLoss, descend
from sb3_trust.policy.parameters import Origin
from sb3_trust.policy.region import Move
from sb3_trust.policy.update import Update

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
        "Passes over each rollout. None is 6, or 4 if the observations hold images; it is 10 under `textbook`.",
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
        "Past this ratio the surrogate grows as log r, so that no single sample can outbid the penalty. None is 1.5, "
        "or inf with `clip_range` or under `textbook`.",
    ] = None
    clip_range: Annotated[
        float | Schedule | None, rules.or_schedule(rules.POSITIVE), "PPO's clipping of the ratio. None is off."
    ] = None
    clip_range_vf: Annotated[
        float | Schedule | None,
        rules.or_schedule(rules.POSITIVE),
        "PPO's clipping of the value, in the reward's units. None is off.",
    ] = None
    vf_coef: Annotated[float, rules.NON_NEGATIVE, "The weight of the value loss."] = 0.5
    max_grad_norm: Annotated[float, rules.POSITIVE_OR_INF, "Longer gradients are scaled down to this norm."] = 0.5

    def __post_init__(self, _init_setup_model: bool) -> None:
        self._learning_rate_factor = 1.0
        super().__post_init__(_init_setup_model)

    def _defaults(self) -> dict[str, Any]:
        if self.textbook:
            published = {"learning_rate": 3e-4, "n_epochs": 10, "max_kl_factor": math.inf, "max_ratio": math.inf}
            return super()._defaults() | published
        return super()._defaults() | {
            "n_epochs": 4 if self._has_images() else 6,
            "max_kl_factor": 3.0,
            "max_ratio": 1.5 if self.clip_range is None else math.inf,
        }

    def _check_arguments(self) -> None:
        super()._check_arguments()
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
        """Update the actor and the critic from the rollout buffer."""
        with self._update() as update:
            region, network, max_kl = update.region, update.region.network, self._max_kl(update)
            clips = {name: current(self, name) for name in ("clip_range", "clip_range_vf")}
            policy_loss = PenalizedLoss(region, self.kl_coef, self.max_ratio, clips["clip_range"])
            value_loss = ValueLoss(region, update.value_unit, self.vf_coef, clips["clip_range_vf"])
            actor = network.actor_parameters if region.has_signal and max_kl else []
            losses: list[Loss] = [policy_loss, value_loss] if actor else [value_loss]

            origin = Origin([*actor, *network.critic_parameters])
            descend(
                region,
                update.coordinates,
                list(origin.values),
                losses,
                self.n_epochs,
                self.batch_size,
                self.max_grad_norm,
            )
            move = self._limit(update, origin, max_kl)

            self._n_updates += self.n_epochs
            self._log_losses(update, policy_loss, value_loss, clips)
            self._log(kl_coef=self.kl_coef, backtracks=move.backtracks)
            if actor:
                self._adapt(move.proposed_kl, update.target_kl)
            if not (actor and move.fraction):
                update.stay()
                idle = "zero radius" if region.has_signal and not max_kl else "zero gradient"
                self._log(no_step_reason="every trial step rejected" if actor else idle)

    def _max_kl(self, update: Update) -> float:
        adapting = self.adapt_learning_rate or (self.adapt_kl_coef and self.kl_coef > 0)
        return update.max_kl(self.max_kl_factor) if adapting else math.inf

    def _limit(self, update: Update, origin: Origin, max_kl: float) -> Move:
        """Shorten a step that went too far. The critic keeps its fit, unless the actor reads its weights."""
        region, step = update.region, origin.displacement()
        actor = set(region.network.actor_parameters)
        move = region.limit(origin, {p: change for p, change in step.items() if p in actor}, max_kl)
        if move.fraction or origin.displacement():
            return move
        # The critic's fit moved the policy by itself, and the search undid everything. Shorten both together.
        return region.limit(origin, step, max_kl)

    def _adapt(self, kl: float, target_kl: float) -> None:
        factor = coefficient_factor(kl, target_kl)
        if self.adapt_kl_coef and self.kl_coef > 0:
            self.kl_coef = scale_within(self.kl_coef, factor, KL_COEF_BOUNDS)
        if self.adapt_learning_rate:
            self._learning_rate_factor = scale_within(
                self._learning_rate_factor, 1 / factor, LEARNING_RATE_FACTOR_BOUNDS
            )

    def _log_losses(
        self, update: Update, policy_loss: PenalizedLoss, value_loss: ValueLoss, clips: dict[str, float | None]
    ) -> None:
        position, error = update.region.position, value_loss.mean()
        loss = self.kl_coef * position.kl - position.objective + self.vf_coef * error / update.value_unit**2
        self._log(value_loss=error, loss=loss, **{name: clip for name, clip in clips.items() if clip is not None})
        if clips["clip_range"] is not None:
            self._log(clip_fraction=policy_loss.clip_fraction())
