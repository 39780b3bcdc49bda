"""Reads values as people type them on a command line. No Python that they type is run."""

import ast
import math
import pkgutil
import re
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_trust.compare.checks import CompareError, refusing

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}
_MODULES = {"nn": "torch.nn", "th": "torch", "optim": "torch.optim", "np": "numpy", "gym": "gymnasium"}
_DOTTED = re.compile(r"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")
_WANTS_CODE = re.compile(r"(^policy|_class|_fn)$")


def assignment(text: str, form: str = "NAME=VALUE") -> tuple[str, Any]:
    name, equals, rest = (part.strip() for part in text.partition("="))
    if not (name and equals and rest):
        raise CompareError(f"{text!r} is not {form}.")
    with refusing(f"The value in {text!r} is not a Python literal, a word, a path or the name of a class"):
        return name, _value(rest, name)


def wrapper(text: str) -> str | tuple[str, dict[str, Any]]:
    """``NAME`` or ``NAME(argument=value, ...)``."""
    name, bracket, rest = text.strip().partition("(")
    with refusing(f"--wrapper {text!r} is not NAME or NAME(argument=value, ...)"):
        return (name, _value(f"dict({rest}", name)) if bracket else name


def _value(text: str, name: str) -> Any:
    if text[0] in "[{('\"" or re.match(r"([\w.]+\(|lambda\b.*:|-?[\d.]+,)", text):
        return _evaluate(ast.parse(text, mode="eval").body, name)
    if re.fullmatch(r"\d+[eE]\+?\d{1,2}", text):  # 1e5 is a count.
        return int(float(text))
    if schedule := re.fullmatch(r"lin_(\d[\d.eE+-]*)", text):
        return LinearSchedule(float(schedule[1]), 0.0, 1.0)
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return _word(text, name)


def _word(text: str, name: str) -> Any:
    """Text stays text, unless it is a constant, or names code. ``data.csv`` is text; ``nn.ReLU`` is a class."""
    if _DOTTED.fullmatch(text):
        first, _, rest = text.partition(".")
        if first in (*_MODULES, "torch") or _WANTS_CODE.search(name.rpartition(".")[2]):
            return pkgutil.resolve_name(f"{_MODULES[first]}.{rest}" if first in _MODULES else text)
    elif name == "activation_fn":
        return pkgutil.resolve_name(f"torch.nn.{text}")
    return _WORDS.get(text.lower(), text)


def _evaluate(node: ast.expr, name: str) -> Any:
    match node:
        case ast.Name() | ast.Attribute():
            return _word(ast.unparse(node), name)
        case ast.List(elts=items):
            return [_evaluate(item, name) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_evaluate(item, name) for item in items)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, name)
        case ast.Call(func=ast.Name(id="float"), args=[text], keywords=[]):
            return float(_evaluate(text, name))
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(each.arg for each in keywords):
            return {each.arg: _evaluate(each.value, str(each.arg)) for each in keywords}
        case ast.Dict(keys=keys, values=items) if all(keys):
            names = [_evaluate(key, "") for key in keys if key]
            return {key: _evaluate(item, str(key)) for key, item in zip(names, items, strict=True)}
        case ast.Constant(value=value):
            return value
    raise ValueError(f"{ast.unparse(node)} would have to be run. Use compare() from Python for that")
