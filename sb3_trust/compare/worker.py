"""The process in which one run trains."""

import json
import os
import pathlib
import pickle
import sys
import threading

import torch as th

from sb3_trust.files import write_whole


def _exit_with_parent(channel: int) -> None:
    os.read(channel, 1)
    os._exit(1)


def _work() -> None:
    """Read the parent's import path and a run from standard input, and write the result to the file named."""
    sys.path[:] = pickle.load(sys.stdin.buffer)
    run = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, args=(sys.stdin.fileno(),), daemon=True).start()
    th.set_num_threads(1)
    text = json.dumps(run.measure(), separators=(",", ":"))
    write_whole(pathlib.Path(sys.argv[1]), lambda path: path.write_text(f"{text}\n"))


if __name__ == "__main__":
    _work()
