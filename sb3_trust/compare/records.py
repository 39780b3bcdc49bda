"""The stored form of one run, and how earlier forms are brought up to date."""

import json
from typing import Any

from sb3_trust.compare.describe import without_digests

Record = dict[str, Any]

FORMAT = 2
BINS = 100
"""A run is stored as this many equal spans of steps."""
OUR_SOURCE = "the source of sb3_trust"
ENVIRONMENT_SETTINGS = ("environment", "env_kwargs", "wrappers", "flatten", "steps")
"""The settings that all algorithms on one environment share."""

_FIELDS = {
    **{"env": str, "algo": str, "seed": int, "steps_taken": int, "seconds": float | int},
    **dict.fromkeys(("settings", "versions", "fingerprint", "arguments", "final_arguments", "limits"), dict),
    **dict.fromkeys(("info_sums", "logs", "evaluations"), dict),
    **dict.fromkeys(("episodes", "return_sums", "elapsed"), list),
}


def key_of(record: Record) -> tuple[str, str, int]:
    return record["env"], record["algo"], record["seed"]


def dumps(record: Record) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"


def loads(text: bytes) -> Record:
    """A record of the present format.

    :raises ValueError, KeyError, TypeError: If the text is no record.
    """
    record = json.loads(text)
    if record["format"] > FORMAT:
        raise ValueError(f"it has format {record['format']}, from a newer sb3_trust")
    if record["format"] == 1:
        record = _from_format_1(record)
    if wrong := [name for name, kind in _FIELDS.items() if not isinstance(record.get(name), kind)]:
        raise ValueError(f"it lacks {', '.join(wrong)}")
    series = [record["episodes"], record["return_sums"], record["elapsed"]]
    if any(len(values) != BINS for values in [*series, *record["info_sums"].values(), *record["logs"].values()]):
        raise ValueError("it is incomplete")
    return record


def _from_format_1(old: Record) -> Record:
    """Format 1 has no fingerprints, resolved arguments, logs or info keys, and one evaluation at most."""
    settings = _objects_from_format_1(without_digests(old["settings"]))  # Its digests were computed another way.
    score = old.pop("eval_return")
    return old | {
        "format": FORMAT,
        "migrated_from": 1,
        "settings": settings | {"env_kwargs": {}, "wrappers": [], "flatten": False, "eval_points": 1},
        # All that is known of the code: if it was ours, it is not today's.
        "fingerprint": {
            "environment": {},
            "algorithm": {OUR_SOURCE: "0.1.0"} if "sb3_trust" in old["versions"] else {},
        },
        "evaluations": {} if score is None else {"steps": [settings["steps"]], "return": [score]},
        **{name: {} for name in ("arguments", "final_arguments", "limits", "info_sums", "logs")},
    }


def _objects_from_format_1(value: Any) -> Any:
    """Format 1 listed the fields of every object. Format 2 lists them only if all are scalars."""
    if isinstance(value, list):
        return [_objects_from_format_1(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "class" in value and "_np_random" in value:
        fields = {name: item for name, item in value.items() if name != "_np_random"}
        plain = len(fields) > 1 and not any(isinstance(item, list | dict) for item in fields.values())
        return fields if plain else value["class"]
    return {name: _objects_from_format_1(item) for name, item in value.items()}
