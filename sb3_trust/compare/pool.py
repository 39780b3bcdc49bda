"""Runs each in a process of its own, so that a crash costs one run."""

import os
import pathlib
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import cloudpickle
from tqdm import tqdm

from sb3_trust.compare.plan import CompareError
from sb3_trust.compare.run import Run
from sb3_trust.compare.store import path_of

_ALONE = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "SB3_TRUST_DISTRIBUTED": "0"}


class Failure(NamedTuple):
    env: str
    algo: str
    seed: int
    reason: str
    log: pathlib.Path


def execute(folder: pathlib.Path, runs: list[Run], jobs: int, progress_bar: bool) -> list[Failure]:
    try:
        payloads = [pickle.dumps(sys.path) + cloudpickle.dumps(run) for run in runs]
    except (TypeError, pickle.PicklingError) as error:
        raise CompareError(f"A factory, class or argument cannot be sent to another process: {error}") from error
    (folder / "runs").mkdir(exist_ok=True)
    processes: list[subprocess.Popen[bytes]] = []

    def work(run: Run, payload: bytes) -> Failure | None:
        env, algo = run.header["env"], run.header["algo"]
        result = path_of(folder, env, algo, run.seed)
        log = result.with_suffix(".log")
        command = [sys.executable, "-m", "sb3_trust.compare.worker", str(result)]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=os.environ | _ALONE
            )
        processes.append(process)
        assert process.stdin is not None
        try:
            with process.stdin as channel:  # A worker ends when this closes, however we end.
                channel.write(payload)
                channel.flush()
                process.wait()
        except BrokenPipeError:
            process.wait()
        if result.exists():
            log.unlink()
            return None
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return Failure(env, algo, run.seed, f"exit code {process.returncode}: {last}", log)

    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(work, *pair) for pair in zip(runs, payloads, strict=True)]
        for future in tqdm(as_completed(futures), total=len(runs), unit="run", disable=not (progress_bar and runs)):
            future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.kill()
    return [failure for future in futures if (failure := future.result())]
