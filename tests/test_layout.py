"""Imports point down only."""

import ast
import pathlib

PACKAGE = pathlib.Path(__file__).parents[1] / "sb3_trust"
LAYERS = [
    "arguments defaults extras files finite hybrid optim",
    "policies vector",
    "compat shared_arguments",
    "distributed rollout",
    "networks",
    "scaling",
    "collect step",
    "algorithm evaluation exporting",
    "natural_gradient",
    "npg trpo adaptive_kl_ppo",
    "__init__",
    "compare zoo __main__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def test_each_module_imports_only_its_own_folder_and_lower_ones():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sb3_trust"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert name == own or LEVELS.get(name, LEVELS["__init__"]) < LEVELS[own], (path, name)
