"""A second torch device that computes on the CPU, but keeps a GPU's rules.

Its tensors do not mix with the CPU's or convert to NumPy, and every read from it is counted. It says nothing of a
GPU's speed or kernels. Importing this changes torch for the whole process.
"""

import collections
import copy
import traceback

import torch as th
from torch._decomp import decompositions
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from sb3_trust.compat.switches import setting

_setup_privateuseone_for_python_backend("simulated")
th.serialization.register_package(0, lambda _: None, lambda storage, place: storage if "simulated" in place else None)
DEVICE, aten = th.device("simulated", 0), th.ops.aten
READS = collections.Counter()
"""How often the host has waited for the device, by function of the package."""
TAKE_CPU_TENSORS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
WAIT = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default, aten.nonzero.default)


class Remote(th.Tensor):
    __torch_function__ = th._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = th.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __repr__(self):
        return f"Remote({self.held})"

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = Remote(self.held.clone()).requires_grad_(self.requires_grad)
        vars(twin).update({name: copy.deepcopy(x, memo) for name, x in vars(self).items() if name != "held"})
        return twin


def dispatch(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, th.Tensor)]
    remote, target = any(isinstance(x, Remote) for x in tensors), kwargs.get("device")
    stays = remote if target is None else target.type == DEVICE.type
    if not (remote or stays):
        return function(*args, **kwargs)
    if remote and function not in TAKE_CPU_TENSORS and any(x.dim() and not isinstance(x, Remote) for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")
    if function in TAKE_CPU_TENSORS and not isinstance(args[0], Remote):
        if function is not aten.copy_.default:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        stays = False
    if function in WAIT or not stays:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        READS[next((code.co_name for code in callers if "sb3_trust" in code.co_filename), None)] += 1
    given = {id(x.held): x for x in tensors if isinstance(x, Remote)}
    args, kwargs = tree_map_only(Remote, lambda x: x.held, (args, kwargs | ({"device": "cpu"} if target else {})))
    result = function(*args, **kwargs)
    if th.Tag.inplace_view in function.tags:  # Such as squeeze_, which changes the shape of its argument.
        return return_and_correct_aliasing(function, (tensors[0], *args[1:]), kwargs, Remote(result))
    writes = function._schema.is_mutable
    return (
        tree_map_only(th.Tensor, lambda x: given[id(x)] if writes and id(x) in given else Remote(x), result)
        if stays
        else result
    )


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Functions(TorchFunctionMode):
    """For the calls that torch would take straight to a real device's kernels."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is th.lstm and isinstance(args[0], Remote):
            return decompositions.lstm_impl(*args)
        if function is th.Tensor.new_tensor:
            return th.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if function in (th.tensor, th.as_tensor) and (device := kwargs.get("device")):
            return function(*args, **kwargs | {"device": None}).to(device)
        if function in (th.Tensor.__getitem__, th.Tensor.__setitem__) and isinstance(args[0], Remote):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(th.as_tensor(x) if isinstance(x, list) or type(x).__name__ == "ndarray" else x for x in index)
            args = args[0], index, *(x if th.is_tensor(x) else th.tensor(x) for x in args[2:])
        return function(*args, **kwargs)


def moved(module, *args, to=th.nn.Module.to):
    """As on a GPU, the parameters keep their identity, so that the optimizer still has them."""
    with setting(th.__future__, "_swap_module_params_on_conversion", True):
        return to(module, *args)


th.nn.Module.to = moved
Kernels().__enter__()
Functions().__enter__()
