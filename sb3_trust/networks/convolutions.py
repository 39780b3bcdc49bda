"""Two ways of running a policy's own convolutions faster. Neither changes what they compute."""

from typing import Any

import torch as th
from torch.overrides import TorchFunctionMode


def channels_last(tensor: th.Tensor) -> th.Tensor:
    """A batch of images with each pixel's channels side by side, on which a CPU's backward pass takes a third less."""
    if tensor.dim() != 4 or not tensor.is_cpu:
        return tensor
    return th.empty_like(tensor, memory_format=th.channels_last).copy_(tensor)


class LeanConvolutions(TorchFunctionMode):
    """Within it, a convolution's gradient is differentiable in the cotangent alone, which is all that Jv needs.

    torch's own also works out the derivatives in the input and the weights, and takes three times as long.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # As nn.Conv2d calls it: input, weight, bias, stride, padding, dilation, groups.
        if function is th.conv2d and len(args) == 7 and args[0].dim() == 4 and all(type(x) is tuple for x in args[3:6]):
            return _Convolution.apply(*args[:3], (*args[3:6], False, (0, 0), args[6]))
        return function(*args, **(kwargs or {}))


class _Convolution(th.autograd.Function):
    @staticmethod
    def forward(context: Any, given: th.Tensor, weight: th.Tensor, bias: th.Tensor | None, settings: Any) -> th.Tensor:
        context.save_for_backward(given, weight)
        context.settings = settings
        return th.convolution(given, weight, bias, *settings)

    @staticmethod
    def backward(context: Any, cotangent: th.Tensor) -> Any:
        given, weight = (tensor.detach() for tensor in context.saved_tensors)
        return *_Gradients.apply(cotangent, given, weight, context.settings, context.needs_input_grad[:3]), None


class _Gradients(th.autograd.Function):
    @staticmethod
    def forward(context: Any, cotangent: Any, given: Any, weight: Any, settings: Any, wanted: Any) -> Any:
        context.save_for_backward(given, weight)
        context.set_materialize_grads(False)
        context.settings = settings
        gradients = th.ops.aten.convolution_backward(cotangent, given, weight, [len(weight)], *settings, wanted)
        return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))

    @staticmethod
    def backward(context: Any, d_given: Any, d_weight: Any, d_bias: Any) -> Any:
        given, weight = context.saved_tensors
        tangent = th.convolution(
            given, th.zeros_like(weight) if d_weight is None else d_weight, d_bias, *context.settings
        )
        if d_given is not None:
            tangent += th.convolution(d_given, weight, None, *context.settings)
        return tangent, None, None, None, None
