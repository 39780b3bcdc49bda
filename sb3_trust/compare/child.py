"""What each process of the pool does around a call."""

import importlib
import multiprocessing.connection
import os
import pathlib
import pickle
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any


def start(lifeline: multiprocessing.connection.Connection, preload: Sequence[str]) -> None:
    _exit_with_parent(lifeline)
    for module in preload:
        importlib.import_module(module)


def call(payload: bytes, log: pathlib.Path) -> tuple[Any, str | None]:
    """The result of a pickled function, or the reason that it failed. All output goes to ``log``."""
    with open(log, "wb") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    try:
        return pickle.loads(payload)(), None
    except BaseException as error:  # As text, since the parent may be unable to unpickle the user's exception.
        traceback.print_exc()
        return None, f"{type(error).__name__}: {error}"[:1000]
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def call_in_fork(payload: bytes, log: pathlib.Path) -> tuple[Any, str | None]:
    """As ``call``, in a copy of this process, which stays as it was for the next call. The result must be small."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def work() -> None:
        _exit_with_parent(multiprocessing.parent_process().sentinel)  # type: ignore[union-attr]
        results.put(call(payload, log))

    process = context.Process(target=work)
    process.start()
    process.join()
    return (None, f"exit code {process.exitcode}: the process died") if results.empty() else results.get()


def _exit_with_parent(lifeline: Any) -> None:
    """Only the parent holds the other end of the lifeline, which therefore closes however the parent ends."""

    def watch() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
