"""``sb3-trust compare``."""

import argparse
import ast
import math
import sys
from typing import Any

from torch import nn

from sb3_trust.compare.comparison import compare
from sb3_trust.compare.plan import ALGORITHMS, CompareError, count
from sb3_trust.compare.report import results_table

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-trust compare",
        description="Train algorithms side by side, and write CSV files, a report and plots. Run it again to resume.",
    )
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--env", **many, required=True, help="environment ids; module:Env-v0 imports the module first")
    add("--algos", **many, required=True, metavar="[LABEL=]NAME", help=f"from {', '.join(ALGORITHMS)}")
    add("--steps", type=float, required=True, help="environment steps in each run, such as 1e5")
    add("--out", required=True, help="the folder for the results")
    add("--seeds", type=int, default=5, help="how many seeds (default: 5)")
    add("--first-seed", type=int, default=0, help="the seed to count from (default: 0)")
    add("--set", **many, default=[], metavar="LABEL.ARGUMENT=VALUE", help="such as trpo.target_kl=0.02")
    add("--n-envs", type=int, default=1, help="environments in each run (default: 1)")
    add("--normalize", action="store_true", help="wrap the environments in VecNormalize")
    add("--target-return", help="a number, or a label for its final return (default: the lowest final return)")
    add("--eval-episodes", type=int, default=0, help="deterministic episodes after each run (default: 0)")
    add("--jobs", type=int, help="runs at a time (default: one for each core)")
    return parser


def _evaluate(node: ast.expr) -> Any:
    """Python literals, ``dict(...)``, layers such as ``nn.ReLU``, and bare words as strings. Nothing is run."""
    match node:
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.Attribute(value=ast.Name(id="nn"), attr=name):
            return getattr(nn, name)
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _evaluate(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return {_evaluate(key): _evaluate(value) for key, value in zip(keys, values, strict=True) if key}
    return ast.literal_eval(node)


def _algo_kwargs(settings: list[str]) -> dict[str, dict[str, Any]]:
    kwargs: dict[str, dict[str, Any]] = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        label, _, name = key.strip().rpartition(".")
        try:
            if not label:
                raise ValueError
            kwargs.setdefault(label, {})[name] = _evaluate(ast.parse(value.strip(), mode="eval").body)
        except (ValueError, SyntaxError, AttributeError, TypeError) as error:
            raise CompareError(
                f"--set {setting!r} is not LABEL.ARGUMENT=VALUE with a Python literal for a value."
            ) from error
    return kwargs


def _target(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    algos = {entry.rpartition("=")[0] or entry: entry.rpartition("=")[2] for entry in args.algos}
    if len(algos) < len(args.algos):
        parser.error("two algorithms have the same label: tell them apart as LABEL=NAME")
    try:
        result = compare(
            args.env,
            algos,
            args.steps,
            range(args.first_seed, args.first_seed + count("seeds", args.seeds)),
            out=args.out,
            algo_kwargs=_algo_kwargs(args.set),
            n_envs=args.n_envs,
            normalize=args.normalize,
            target_return=_target(args.target_return),
            eval_episodes=args.eval_episodes,
            jobs=args.jobs,
        )
    except (CompareError, ModuleNotFoundError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. The finished runs are kept: run the same command to resume.\n")
    if len(result.summary):
        print(results_table(result.summary))
    print(f"Report: {result.report}")
    for failure in result.failures:
        print(f"Failed: {failure.algo} on {failure.env}, seed {failure.seed}: {failure.reason}", file=sys.stderr)
    return 1 if result.failures else 0
