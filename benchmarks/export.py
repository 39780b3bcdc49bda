"""Microseconds of CPU time for one deterministic action: exported files, beside ``predict`` and SB3's ``predict``.

python -m benchmarks.export
"""

import pathlib
import tempfile
import time

import numpy as np
import onnxruntime
import torch as th

from benchmarks.cells import CELLS
from sb3_trust import TRPO, export


def microseconds(call, seconds=0.3):
    call()
    start, count = time.process_time(), 0
    while time.process_time() - start < seconds:
        for _ in range(20):
            call()
        count += 20
    return (time.process_time() - start) / count * 1e6


def measure(cell, folder):
    env = cell.make_env()
    model, observation = TRPO(cell.policy, env, device="cpu"), env.reset()
    for name in ("actor.onnx", "actor.pt2"):
        export(model, folder / name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "actor.onnx", options)
    feed = {x.name: np.zeros([1, 1, x.shape[2]], np.float32) for x in session.get_inputs()[1:]}  # Any LSTM's state.
    feed = {"observation": observation} | feed
    module, tensors = th.export.load(folder / "actor.pt2").module(), [*map(th.as_tensor, feed.values())]
    return {
        "onnxruntime": microseconds(lambda: session.run(None, feed)),
        "pt2": microseconds(lambda: module(*tensors)),
        "predict": microseconds(lambda: model.predict(observation, deterministic=True)),
        "SB3's predict": microseconds(lambda: model.policy.predict(observation, deterministic=True)),
    }


if __name__ == "__main__":
    th.set_num_threads(1)
    for name in ("pendulum", "hybrid", "cnn_36", "recurrent"):
        with tempfile.TemporaryDirectory() as path:
            print(name, {key: round(value, 1) for key, value in measure(CELLS[name], pathlib.Path(path)).items()})
