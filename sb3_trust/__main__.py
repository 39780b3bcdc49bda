"""The ``sb3-trust`` command."""

import argparse
import importlib
import os
import sys

TOOLS = {"compare": "train algorithms side by side and report", "zoo": "run RL Zoo's scripts with our algorithms"}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="sb3-trust", description="Tools for sb3_trust.")
    tools = parser.add_subparsers(dest="tool", required=True)
    for name, summary in TOOLS.items():
        tools.add_parser(name, help=summary)
    tool = parser.parse_args(argv[:1]).tool
    # As under `python -m`, users' own environments and wrappers can sit in the working directory.
    sys.path.append(os.getcwd())
    try:
        cli = importlib.import_module(f"sb3_trust.{tool}.cli")
    except ModuleNotFoundError as error:
        parser.exit(2, f"sb3-trust {tool}: {error}\n")
    return cli.main(argv[1:])


if __name__ == "__main__":
    sys.exit(main())
