"""Reductions over the processes that train one model. In a single process each is the identity."""

import atexit
import contextlib
import os
import pathlib
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch as th
import torch.distributed as dist

_SMALL_BYTES = 1 << 18


class World:
    """One process on its own."""

    rank = 0
    size = 1

    def mean(self, tensor: th.Tensor) -> th.Tensor:
        """Average ``tensor`` over ranks, in place, and return it."""
        return tensor

    def stack(self, tensor: th.Tensor) -> th.Tensor:
        """Every rank's ``tensor``, along a new first axis. For a few numbers that need more than a mean."""
        return tensor[None]

    def any(self, flag: bool) -> bool:
        return bool(self.stack(th.tensor(float(flag))).any())

    def moments(self, values: th.Tensor) -> tuple[float, float]:
        """The mean and variance over all ranks."""
        own = values.double().mean()
        means, variances = self.stack(th.stack([own, (values.double() - own).square().mean()])).cpu().T
        return float(means.mean()), float(variances.mean() + means.var(correction=0))

    def gather[T](self, item: T) -> list[T]:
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
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            # torchrun's store outlives a restart, with the addresses of the attempt that failed.
            store = dist.PrefixStore(f"sb3_trust/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            # NCCL refuses two ranks on one GPU.
            nccl = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= th.cuda.device_count()
            backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        _calm_gloo()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._device = device if "nccl" in dist.get_backend() else th.device("cpu")

    def _sum(self, tensor: th.Tensor) -> th.Tensor:
        """In place. Our messages are small, and what counts is latency: gloo's ring takes 2(size − 1) hops.

        Swapping with one partner after another takes log₂(size), and a + b = b + a keeps the ranks identical.
        """
        total = tensor.to(self._device)
        if total.is_cpu and self.size.bit_count() == 1 and total.nbytes <= _SMALL_BYTES:
            other = th.empty_like(total)
            for level in range(self.size.bit_length() - 1):
                partner = self.rank ^ (1 << level)
                transfers: list[Any] = [dist.irecv(other, partner), dist.isend(total, partner)]
                for transfer in transfers:
                    transfer.wait()
                total += other
        else:
            dist.all_reduce(total)
        return tensor.copy_(total)

    def mean(self, tensor: th.Tensor) -> th.Tensor:
        return self._sum(tensor).div_(self.size)

    def stack(self, tensor: th.Tensor) -> th.Tensor:
        stacked = tensor.new_zeros((self.size, *tensor.shape))
        stacked[self.rank] = tensor
        return self._sum(stacked)

    def gather[T](self, item: T) -> list[T]:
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
        if failed := self.stack(th.tensor([int(own is not None)])).nonzero().tolist():
            rank = failed[0][0]
            raise ValueError(f"On rank {rank}: {self.gather(str(own))[rank]}") from own


def _calm_gloo() -> None:
    """Stop gloo's socket thread from preempting the others, on Linux.

    It spins on a lock that the thread it preempted may hold, for a whole time slice. With a rank on every core,
    that makes the average reduction several times slower.
    """
    for name in pathlib.Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def launched() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this as one of several ranks."""
    opted_out = os.environ.get("SB3_TRUST_DISTRIBUTED") == "0"
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    return not opted_out and (several or (dist.is_available() and dist.is_initialized()))


def select_gpu(device: th.device) -> None:
    """Make a plain "cuda" mean this rank's own GPU. Ranks take turns if there are fewer."""
    if device == th.device("cuda") and launched():
        th.cuda.set_device(int(os.environ.get("LOCAL_RANK", th.cuda.current_device())) % th.cuda.device_count())


def join(device: th.device) -> World:
    return Ranks(device) if launched() else World()
