"""Action masks on their way from the environment to the policy."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.hybrid.layout import NESTED, ActionLayout, Part
from sb3_trust.vector.adapter import GymnasiumVecEnv, innermost


class MaskChecker:
    """Turns masks into a boolean matrix, a row for each environment, or says what is wrong with them.

    A mask has an entry for each option of each discrete choice, in the order of the space. For a Dict or a Tuple, it
    may instead be a dict or a tuple of the parts' masks, where a part that is None or left out allows everything.
    """

    def __init__(self, space: Any) -> None:
        layout = ActionLayout(space)
        self._space, self._parts = space, [part for part in layout.parts if part.sizes]
        sizes = np.array(layout.sizes)
        self._starts, self._width = sizes.cumsum() - sizes, int(sizes.sum())
        self._nested = isinstance(space, NESTED)

    def read(self, env: VecEnv, where: str) -> np.ndarray:
        return self(env.env_method("action_masks"), where, env.num_envs, env)

    def __call__(self, masks: Any, where: str, count: int | None = None, source: VecEnv | None = None) -> np.ndarray:
        try:
            masks = np.array(self._joined(masks) if self._nested else masks, dtype=bool)
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(f"The action masks {where} do not fit the action space {self._space}: {error}") from error
        if masks.size != (count or max(masks.size // self._width, 1)) * self._width:
            raise ValueError(
                f"An action mask must have {self._width} entries for each environment, but {where} "
                f"the masks have shape {masks.shape}."
            )
        masks = masks.reshape(-1, self._width)
        legal = np.logical_or.reduceat(masks, self._starts, axis=1)
        if np.count_nonzero(legal) < legal.size:
            if isinstance(inner := innermost(source), GymnasiumVecEnv):
                masks[inner.resetting] = True  # These ignore their actions, so their masks may be anything.
                return self(masks, where, count)
            env, dimension = np.argwhere(~legal)[0]
            path = next(part.path for part in self._parts if dimension < part.columns.stop)
            choice = f" for action dimension {dimension}" if len(self._starts) > 1 else ""
            choice += f" (part {'.'.join(map(str, path))})" if path else ""
            raise ValueError(f"The action mask leaves no legal action{choice} {where}, in environment {env}.")
        return masks

    def _is_nest(self, mask: Any) -> bool:
        if isinstance(self._space, spaces.Dict):
            return isinstance(mask, dict)
        return isinstance(mask, tuple) and len(mask) == len(self._space) and not np.isscalar(mask[0])

    def _joined(self, masks: Any) -> Any:
        """One nest, which may hold a batch, or a list of nests. Flat masks are returned as they are."""
        if not self._is_nest(masks):
            nests = len(masks) and isinstance(masks[0], dict | tuple)
            return np.concatenate([self._joined(mask) for mask in masks]) if nests else masks
        if isinstance(masks, dict) and (unknown := masks.keys() - self._space.keys()):
            raise ValueError(f"it has no part {unknown.pop()!r}")
        blocks = [_block(masks, part) for part in self._parts]
        count = max(map(len, blocks))
        return np.hstack([np.broadcast_to(block, (count, block.shape[1])) for block in blocks])


def _block(mask: Any, part: Part) -> np.ndarray:
    """The part's own columns."""
    width = sum(part.sizes)
    for key in part.path:
        mask = None if mask is None else mask.get(key) if isinstance(mask, dict) else mask[key]
    if mask is None:
        return np.ones((1, width), bool)
    mask = np.asarray(np.hstack(mask) if isinstance(mask, tuple) else mask, bool)
    if not mask.size or mask.size % width:
        raise ValueError(f"part {'.'.join(map(str, part.path))} needs {width} entries, not shape {mask.shape}")
    return mask.reshape(-1, width)
