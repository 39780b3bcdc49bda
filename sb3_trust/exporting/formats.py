"""The files that an actor is written to."""

import importlib
import io
import os
import pathlib
import warnings
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.compat.switches import unvalidated
from sb3_trust.exporting.actor import Actor
from sb3_trust.exporting.observations import entries
from sb3_trust.extras import needs_extra
from sb3_trust.files import write_whole


def export(
    model: BaseAlgorithm,
    path: str | os.PathLike[str],
    vec_normalize: VecNormalize | str | os.PathLike[str] | bool = True,
) -> None:
    """Write what ``model.predict(deterministic=True)`` computes, for batches of any size.

    The file takes observations as the environment gives them, and returns actions within the action space.

    :param model: An actor-critic model. It is left as it is.
    :param path: Ends in ``.onnx``, which needs the export extra, or in ``.pt2`` for ``torch.export``.
    :param vec_normalize: The VecNormalize whose statistics go into the file, or the path that it was saved to.
        True takes the model's own, if it has one. False leaves normalizing to the caller.
    """
    target = pathlib.Path(path)
    if (write := {".onnx": _onnx, ".pt2": _pt2}.get(target.suffix.lower())) is None:
        raise ValueError(f"The path must end in .onnx or .pt2, not {target.name!r}.")
    if not hasattr(getattr(model, "policy", None), "action_dist"):
        raise TypeError(f"export() takes an actor-critic model such as TRPO, not {type(model).__name__}.")
    with th.random.fork_rng(devices=[]), th.no_grad(), unvalidated():
        content = write(Actor(model.policy, entries(model, vec_normalize)))
    write_whole(target, lambda file: file.write_bytes(content))


def _traced(actor: Actor) -> tuple[Any, Any]:
    """The program, and its ``dynamic_shapes``."""
    shapes = (actor.batch_axes(th.export.Dim("batch")),)
    try:
        return th.export.export(actor, actor.example(), dynamic_shapes=shapes, strict=False), shapes
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace {type(actor.policy).__name__} for a batch of any size. Its layers must not "
            f"branch on values, call len() on a batch, or leave torch. torch says: {str(error).splitlines()[:1]}"
        ) from error


def _pt2(actor: Actor) -> bytes:
    file = io.BytesIO()
    th.export.save(_traced(actor)[0], file)
    return file.getvalue()


def _onnx(actor: Actor) -> bytes:
    with needs_extra("export"):
        importlib.import_module("onnxscript")
    (program, shapes), names = _traced(actor), actor.names()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*axis name")  # About each further input that has the same batch size.
        result: Any = th.onnx.export(program, dynamic_shapes=shapes, dynamo=True, verbose=False)
    # torch's own input_names would clash with the inner value that it calls "linear", say, if a Dict has that key.
    graph = result.model.graph
    for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
        if value.name in names:
            value.name = f"inner/{value.name}"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
    return result.model_proto.SerializeToString()
