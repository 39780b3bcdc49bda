"""Reductions over the processes that train one model. In a single process each is the identity."""

import atexit
import contextlib
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch as th
import torch.distributed as dist

T = TypeVar("T")


class World:
    """One process on its own."""

    rank = 0
    size = 1

    def mean(self, tensor: th.Tensor) -> th.Tensor:
        """Average ``tensor`` over ranks, in place, and return it."""
        return tensor

    def max(self, tensor: th.Tensor) -> th.Tensor:
        """The same for the largest value."""
        return tensor

    def gather(self, item: T) -> list[T]:
        return [item]

    def broadcast(self, tensors: Iterable[th.Tensor]) -> None:
        """Give every rank the values that rank 0 holds."""

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block with no reductions inside. A ValueError on any rank is raised on all."""
        yield


class Ranks(World):
    """The default ``torch.distributed`` group."""

    def __init__(self, device: th.device) -> None:
        if not dist.is_initialized():
            timeout = timedelta(seconds=float(os.environ.get("SB3_TRUST_TIMEOUT", 300)))
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timeout)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        self.rank, self.size, self._device = dist.get_rank(), dist.get_world_size(), device

    def _reduce(self, tensor: th.Tensor, operation: Any) -> th.Tensor:
        reduced = tensor.to(self._device)
        dist.all_reduce(reduced, operation)
        return tensor.copy_(reduced)

    def mean(self, tensor: th.Tensor) -> th.Tensor:
        return self._reduce(tensor, dist.ReduceOp.SUM).div_(self.size)

    def max(self, tensor: th.Tensor) -> th.Tensor:
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def gather(self, item: T) -> list[T]:
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item)
        return items

    def broadcast(self, tensors: Iterable[th.Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(tensor.data, src=0)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        own = None
        try:
            yield
        except ValueError as error:
            own = error
        for rank, message in enumerate(self.gather(own and str(own))):
            if message is not None:
                raise ValueError(f"On rank {rank}: {message}") from own


def launched() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this as one of several ranks."""
    opted_out = os.environ.get("SB3_TRUST_DISTRIBUTED") == "0"
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    return not opted_out and (several or (dist.is_available() and dist.is_initialized()))


def select_gpu(device: th.device) -> None:
    """Make a plain "cuda" mean this rank's own GPU."""
    if device == th.device("cuda") and launched():
        th.cuda.set_device(int(os.environ.get("LOCAL_RANK", th.cuda.current_device())))


def join(device: th.device) -> World:
    return Ranks(device) if launched() else World()
