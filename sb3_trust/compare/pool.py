"""Calls functions in processes of their own, so that a crash costs one call and no call can affect another."""

import multiprocessing
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import cloudpickle
from joblib.externals import loky
from tqdm import tqdm

from sb3_trust.compare import child, environments, probe
from sb3_trust.compare.checks import refusing

_ALONE = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "SB3_TRUST_DISTRIBUTED": "0"}

# These import nothing of ours. Sent whole, they let a probe start without the seconds that torch takes to import.
for _module in (child, environments, probe):
    cloudpickle.register_pickle_by_value(_module)


class Outcome(NamedTuple):
    value: Any
    error: str | None


def pickled(value: Any) -> bytes:
    with refusing("A factory, class or argument cannot be sent to another process"):
        return cloudpickle.dumps(value)


def execute(
    calls: Sequence[Callable[[], Any]],
    jobs: int,
    logs: Sequence[pathlib.Path] = (),
    preload: Sequence[str] = (),
    progress_bar: bool = False,
) -> list[Outcome]:
    """The outcome of each call.

    :param logs: A file for what each call prints.
    :param preload: Modules that all calls need. Where forking is safe, each job imports them once and forks for
        each call, which saves seconds on every run.
    """
    payloads = [pickled(call) for call in calls]
    forking = bool(preload) and sys.platform == "linux"
    lifeline, parents_end = multiprocessing.Pipe(duplex=False)
    idle: dict[int, loky.ProcessPoolExecutor] = {}

    def isolated(payload: bytes, log: pathlib.Path) -> Outcome:
        # Pools of one, since a crash breaks a whole pool. Unlike multiprocessing, loky does not run the user's script
        # again in its workers.
        pool = idle.pop(threading.get_ident(), None)
        pool = pool or loky.ProcessPoolExecutor(1, initializer=child.start, initargs=(lifeline, preload), env=_ALONE)
        try:
            outcome = Outcome(*pool.submit(child.call_in_fork if forking else child.call, payload, log).result())
        except BrokenExecutor:
            return Outcome(None, "the process died")
        if forking:
            idle[threading.get_ident()] = pool
        else:
            pool.shutdown()
        return outcome

    threads = ThreadPoolExecutor(jobs)
    try:
        pairs = zip(payloads, logs or [pathlib.Path(os.devnull)] * len(calls), strict=True)
        futures = [threads.submit(isolated, *pair) for pair in pairs]
        for future in tqdm(as_completed(futures), total=len(calls), unit="run", disable=not (progress_bar and calls)):
            future.result()
        for pool in idle.values():
            pool.shutdown()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        parents_end.close()  # After Ctrl-C, this ends the processes that are still at work.
        threads.shutdown()
        lifeline.close()
    return [future.result() for future in futures]
