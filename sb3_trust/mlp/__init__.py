"""The fast path: a stock MLP policy on the CPU, run on its weights directly, with no modules and no autograd."""

from sb3_trust.mlp.network import MlpNetwork
from sb3_trust.mlp.runner import MlpRunner
from sb3_trust.mlp.view import Mlp, recognize

__all__ = ["Mlp", "MlpNetwork", "MlpRunner", "recognize"]
