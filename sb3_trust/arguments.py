"""Each constructor argument is declared once, as a dataclass field: ``Annotated[type, Rule, "what it does"]``.

The signature, the checks and the docstring all come from that declaration. A subclass may repeat a field with a
bare type, to give it another default.
"""

import functools
import inspect
import math
import numbers
import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args, get_origin

import numpy as np

# In `float | Auto`, a None that setup replaces with a value. A type checker sees the attribute as never None.
if TYPE_CHECKING:
    Auto = Any
else:
    Auto = type(None)


class ArgumentError(ValueError, AssertionError):
    """A bad argument. It is also an AssertionError, which is what scripts written for SB3 expect to catch."""


class Rule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value
    """To a plain Python value: NumPy scalars in an optimizer make a zip unloadable."""
    scheduled: bool = False
    """Whether the argument may be a schedule."""


def _number(expected: str, accepts: Callable[[Any], bool], convert: Callable[[Any], Any] = float) -> Rule:
    return Rule(expected, lambda x: isinstance(x, numbers.Real) and not isinstance(x, bool) and accepts(x), convert)


def integer(low: int) -> Rule:
    return _number(f"an integer of at least {low}", lambda x: low <= x < math.inf and x == int(x), int)


def or_schedule(rule: Rule) -> Rule:
    """A schedule may reach zero."""
    return rule._replace(expected=f"{rule.expected} or a schedule", scheduled=True)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(map(repr, choices))}", lambda x: isinstance(x, str) and x in choices)


ANYTHING = Rule("anything", lambda _: True)
BOOLEAN = Rule("True or False", lambda x: isinstance(x, int | np.bool_ | np.integer) and x in (0, 1), bool)
DICT = Rule("a dict", lambda x: isinstance(x, dict))
FUNCTIONS = Rule(
    "a dict from names to functions",
    lambda x: isinstance(x, dict) and all(isinstance(name, str) and callable(f) for name, f in x.items()),
)
CLASS = Rule("a class", callable)
FINITE = _number("a finite number", math.isfinite)
POSITIVE = _number("a positive number", lambda x: 0 < x < math.inf)
NON_NEGATIVE = _number("a number of at least 0", lambda x: 0 <= x < math.inf)
POSITIVE_OR_INF = _number("a positive number or inf", lambda x: x > 0)
AT_LEAST_ONE = _number("at least 1, or inf", lambda x: x >= 1)
UNIT = _number("between 0 and 1", lambda x: 0 <= x <= 1)
BELOW_ONE = _number("at least 0 and below 1", lambda x: 0 <= x < 1)
OPEN_UNIT = _number("above 0 and below 1", lambda x: 0 < x < 1)

MAX_LIMITS = 8


def _is_limit(value: Any) -> bool:
    return callable(value) or NON_NEGATIVE.accepts(value)


LIMITS = Rule(
    f"a number of at least 0, a schedule, or a dict of 1 to {MAX_LIMITS} of these by their keys in `info`",
    lambda x: (
        0 < len(x) <= MAX_LIMITS and all(isinstance(key, str) and _is_limit(limit) for key, limit in x.items())
        if isinstance(x, dict)
        else _is_limit(x)
    ),
)

FOREIGN = {
    "n_epochs": "n_critic_updates",
    "clip_range": "target_kl",
    "clip_range_vf": "learning_rate, the critic's",
    "vf_coef": "learning_rate, the critic's",
    "max_grad_norm": "target_kl",
    "use_rms_prop": "policy_kwargs['optimizer_class']",
    "rms_prop_eps": "policy_kwargs['optimizer_kwargs']",
    "n_critic_updates": "n_epochs",
    "cg_max_steps": "n_epochs",
    "cg_damping": "kl_coef",
    "sub_sampling_factor": "batch_size",
    "line_search_shrinking_factor": "max_kl_factor",
    "line_search_max_iter": "max_kl_factor",
}
"""Arguments of PPO, A2C and sb3-contrib's TRPO, each with the nearest setting of a class that lacks it."""


class Argument(NamedTuple):
    type: Any
    rule: Rule
    doc: str
    default: Any


@functools.cache
def arguments(cls: type) -> dict[str, Argument]:
    """The declared arguments of ``cls``, in the order of their first declaration."""
    found: dict[str, Argument] = {}
    for base in reversed([base for base in cls.__mro__ if "__dataclass_fields__" in vars(base)]):
        for name, annotation in inspect.get_annotations(base).items():
            default = vars(base).get(name, inspect.Parameter.empty)
            if get_origin(annotation) is Annotated:
                found[name] = Argument(*get_args(annotation), default)  # type: ignore[call-arg]
            elif name in found:
                found[name] = found[name]._replace(type=annotation, default=default)
    return found


def check_arguments(model: Any, progress: float) -> None:
    """Check the model's attributes against their rules, and make them plain Python values."""
    for name, (annotation, rule, _, _) in arguments(type(model)).items():  # type: ignore[arg-type]
        value = getattr(model, name, None)
        if rule is ANYTHING or (value is None and type(None) in get_args(annotation)):
            continue
        if rule.scheduled and callable(value):
            current(name, value, progress)
        elif not rule.accepts(value):
            raise ArgumentError(f"`{name}` must be {rule.expected}, not {value!r}.")
        elif (plain := rule.convert(value)) is not value:
            setattr(model, name, plain)


def current(name: str, value: Any, progress: float) -> Any:
    """The value that an argument has now, be it a constant or a schedule of the remaining progress."""
    if not callable(value):
        return value
    result = value(progress)
    if result is None or not NON_NEGATIVE.accepts(float(result)):
        raise ArgumentError(
            f"The schedule for `{name}` gave {result!r} at progress {progress:g}: it must be 0 or more."
        )
    return float(result)


def warn(message: str) -> None:
    """A warning that points at the user's line, however deep in our code and SB3's it arises."""
    packages = [frame.f_globals.get("__name__", "").split(".")[0] for frame, _ in traceback.walk_stack(sys._getframe())]
    depth = next((i for i, package in enumerate(packages) if package not in ("sb3_trust", "stable_baselines3")), 0)
    warnings.warn(message, stacklevel=depth + 1)


def without_foreign(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """Drop the arguments of other algorithms that mean nothing to ``cls``, with a warning for each."""
    foreign = [name for name in given if name in FOREIGN and name not in arguments(cls)]
    for name in foreign:
        warn(f"{cls.__name__} ignores `{name}`. The nearest setting is {FOREIGN[name]}.")
    return {name: value for name, value in given.items() if name not in foreign}


def declared[C: type](cls: C) -> C:
    """Finish a dataclass of declared arguments: a readable signature, ``:param`` lines, and foreign arguments."""
    generated, table = vars(cls)["__init__"], arguments(cls)

    @functools.wraps(generated)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        generated(self, *args, **without_foreign(cls, kwargs))

    signature = inspect.signature(generated)
    parameters = [
        parameter.replace(annotation=table[name].type if name in table else parameter.empty)
        for name, parameter in signature.parameters.items()
    ]
    __init__.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    lines = [
        textwrap.fill(f":param {name}: {table[name].doc}", 110, subsequent_indent="    ")
        for name in signature.parameters
        if name in table
    ]
    cls.__init__ = __init__  # type: ignore[misc]
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", *lines])
    return cls
