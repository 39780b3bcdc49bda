"""``sb3-trust compare``."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from sb3_trust.compare import markdown, store, values
from sb3_trust.compare.checks import CompareError, count
from sb3_trust.compare.comparison import compare, report
from sb3_trust.compare.document import Comparison
from sb3_trust.compare.plan import ALGORITHMS
from sb3_trust.compare.plots import FORMATS

_PASSED_ON = ("flatten", "n_envs", "normalize", "eval_episodes", "eval_points", "save_models", "reuse_outdated", "jobs")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-trust compare",
        description="Train algorithms side by side, and write CSV files, a report and plots. Run it again to resume. "
        "Without --env, --algos and --steps, it only reports on stored runs.",
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--out", required=True, help="the folder for the results")

    add = parser.add_argument_group("environments").add_argument
    add("--env", **many, metavar="[LABEL=]ID", help="module:Env-v0 imports the module first")
    add("--env-kwargs", **many, metavar="NAME=VALUE", help="arguments for gym.make, such as g=9.81")
    add("--wrapper", **many, metavar="NAME", help="such as my_module.Wrapper, or 'TimeLimit(max_episode_steps=50)'")
    add("--flatten", action="store_true", help="flatten the observations, after the wrappers")
    add("--n-envs", type=int, default=1, help="environments in each run (default: 1)")
    add("--normalize", action="store_true", help="wrap the environments in VecNormalize")

    add = parser.add_argument_group("training").add_argument
    add("--algos", **many, metavar="[LABEL=]NAME", help=f"from {', '.join(ALGORITHMS)}")
    add("--set", **many, metavar="LABEL.ARGUMENT=VALUE", help="such as trpo.target_kl=0.02")
    add("--steps", type=float, help="environment steps in each run, such as 1e5")
    add("--seeds", type=int, default=5, help="how many seeds (default: 5)")
    add("--first-seed", type=int, default=0, help="the seed to count from (default: 0)")
    add("--jobs", type=int, help="runs at a time (default: one for each core)")
    add("--reuse-outdated", action="store_true", help="reuse runs even if their code or data have changed")

    add = parser.add_argument_group("measuring").add_argument
    add("--eval-episodes", type=int, default=0, help="deterministic episodes at each evaluation (default: 0)")
    add("--eval-points", type=int, default=1, help="evaluations in each run (default: 1, at its end)")
    add("--info", **many, metavar="KEY[:HOW]", help="keys of info to report; HOW is sum, mean, last, max or min")
    add("--save-models", action="store_true", help="save each trained model")

    add = parser.add_argument_group("reporting").add_argument
    add("--target-return", help="a number, or a label for its final return (default: the lowest final return)")
    add("--baseline", metavar="LABEL", help="for the probability of improvement (default: ppo)")
    add("--score-range", **many, metavar="ENV=LOW,HIGH", help="the returns that score 0 and 1")
    add("--formats", **many, choices=FORMATS, help="of the plots (default: png)")
    add("--from", **many, dest="sources", metavar="PATH", help="report on these folders or exported files")
    add("--export", metavar="FILE", help="also write the runs to one file of JSON lines")
    return parser


def _labelled(what: str, entries: list[str]) -> dict[str, str]:
    labelled = {entry.rpartition("=")[0] or entry: entry.rpartition("=")[2] for entry in entries}
    if len(labelled) < len(entries):
        raise CompareError(f"two {what} have the same label: tell them apart as LABEL=NAME")
    return labelled


def _algo_kwargs(settings: list[str], labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    kwargs: dict[str, dict[str, Any]] = {}
    for setting in settings:
        key, value = values.assignment(setting, "LABEL.ARGUMENT=VALUE")
        # A label may hold dots, and so may an argument, as in policy_kwargs.net_arch.
        label = max((each for each in labels if key.startswith(f"{each}.")), key=len, default=key.rpartition(".")[0])
        if not label:
            raise CompareError(f"{setting!r} is not LABEL.ARGUMENT=VALUE.")
        *parents, name = key[len(label) + 1 :].split(".")
        place = kwargs.setdefault(label, {})
        for parent in parents:
            place = place.setdefault(parent, {})
            if not isinstance(place, dict):
                raise CompareError(f"{setting!r} reaches into {parent}, which was set to {place!r}.")
        place[name] = value
    return kwargs


def _target(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def _score_range(entry: str) -> tuple[str, tuple[float, float]]:
    env, _, bounds = entry.rpartition("=")
    try:
        low, high = map(float, bounds.strip("()[] ").split(","))
    except ValueError as error:
        raise CompareError(f"--score-range {entry!r} is not ENV=LOW,HIGH.") from error
    return env, (low, high)


def _run(args: argparse.Namespace) -> Comparison:
    options: dict[str, Any] = {"out": args.out, "target_return": _target(args.target_return), "baseline": args.baseline}
    options |= {"score_ranges": dict(map(_score_range, args.score_range)), "formats": args.formats or ["png"]}
    given = {"--env": args.env, "--algos": args.algos, "--steps": args.steps is not None}
    if not any(given.values()):
        return report(args.sources or args.out, **options)
    if absent := [flag for flag, value in given.items() if not value]:
        raise CompareError(f"training also needs {' and '.join(absent)}.")
    if args.sources:
        raise CompareError("--from only reports: leave out --env, --algos and --steps.")
    algos = _labelled("algorithms", args.algos)
    return compare(
        _labelled("environments", args.env),
        algos,
        args.steps,
        range(args.first_seed, args.first_seed + count("seeds", args.seeds)),
        algo_kwargs=_algo_kwargs(args.set, algos),
        env_kwargs=dict(map(values.assignment, args.env_kwargs)),
        wrappers=[values.wrapper(entry) for entry in args.wrapper],
        info_keys=args.info,
        **{name: getattr(args, name) for name in _PASSED_ON},
        **options,
    )


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        result = _run(args)
        if args.export:
            store.export(args.sources or args.out, args.export)
    except (CompareError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. The finished runs are kept: run the same command to resume.\n")
    if len(result.summary):
        print(markdown.results(result.summary))
    if len(result.aggregate):
        print(f"\n{markdown.across_tasks(result.aggregate, result.baseline)}")
    print(f"Report: {result.report}")
    for failure in result.failures:
        print(f"Failed: {failure.algo} on {failure.env}, seed {failure.seed}: {failure.reason}", file=sys.stderr)
    return 1 if result.failures else 0
