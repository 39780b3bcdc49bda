"""``optimizer.step`` for many small steps. Around a plain fused Adam, torch's Python takes longer than its kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch as th


def stepper(optimizer: Any, parameters: list[th.Tensor]) -> Callable[[], None]:
    """A function that steps the optimizer, while these parameters keep their ``grad`` tensors and no other has one."""
    group, states = optimizer.param_groups[0], [optimizer.state.get(parameter) for parameter in parameters]
    hooks = [getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post")]
    plain = type(optimizer) is th.optim.Adam and len(optimizer.param_groups) == 1 and "step" not in vars(optimizer)
    if not (plain and group["fused"] and not group["amsgrad"] and all(states) and not any(hooks) and _kernel_agrees()):
        return optimizer.step
    if group.get("decoupled_weight_decay") or not set(group["params"]).issuperset(parameters):
        return optimizer.step
    columns = [[state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")]
    return functools.partial(_step, group, parameters, [parameter.grad for parameter in parameters], *columns)


def _step(group: dict[str, Any], parameters: Any, gradients: Any, means: Any, squares: Any, counts: Any) -> None:
    th._foreach_add_(counts, 1)
    settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
    beta1, beta2 = group["betas"]
    th._fused_adam_(parameters, gradients, means, squares, [], counts, beta1=beta1, beta2=beta2, **settings)


@functools.cache
def _kernel_agrees() -> bool:
    """Whether this version of torch has the private kernel, and it takes the step that the optimizer takes."""
    own, theirs = (th.ones(2, requires_grad=True) for _ in range(2))
    own.grad = theirs.grad = th.tensor([1.0, -3.0])
    optimizer = th.optim.Adam([theirs], fused=True)
    optimizer.step()
    try:
        with th.no_grad():
            _step(optimizer.param_groups[0], [own], [own.grad], [th.zeros(2)], [th.zeros(2)], [th.zeros(())])
    except AttributeError, TypeError, RuntimeError:
        return False
    return th.equal(own, theirs)
