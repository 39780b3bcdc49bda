"""The reference pages against the code. ``python -m tests.test_docs`` rewrites the page of arguments."""

import inspect
import pathlib
import re

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.arguments import arguments
from tests.step.test_limits import Costly
from tests.step.test_objectives import entropy
from tests.support import ALGORITHMS, make

ROOT = pathlib.Path(__file__).parent.parent
SECTIONS = {
    "All three classes": ALGORITHMS,
    "NPG and TRPO": [NPG, TRPO],
    "TRPO": [TRPO],
    "NPG": [NPG],
    "AdaptiveKLPPO": [AdaptiveKLPPO],
}
INTRODUCTION = """# Arguments

`help(TRPO)` shows the same text. Arguments are read at each update, so a callback can assign `model.ent_coef` and \
the like. As in SB3, that does not hold for `learning_rate`, `n_steps`, `gamma`, `gae_lambda` or the policy's \
arguments: pass those to `load`. A schedule is a function of the remaining progress, which goes from 1 to 0. \
An *image* is a Box of three dimensions, other than one of under 1,296 entries that the policy just flattens. \
The *replay* is the last few rollouts, which an update uses again. \
[What the defaults do](defaults.md) explains it.

`learn`, `predict`, `save` and `load` take SB3's arguments. For [masks](masks-and-memory.md), `learn` also takes \
`use_masking`, and `predict` takes `action_masks`.
"""


def arguments_page():
    lines, listed = [INTRODUCTION], set()
    for title, classes in SECTIONS.items():
        lines += [f"## {title}\n", "| Argument | Default | Meaning |", "| --- | --- | --- |"]
        for name, argument in arguments(classes[0]).items():
            if (name, argument.doc) not in listed and all(arguments(cls).get(name) == argument for cls in classes):
                listed.add((name, argument.doc))
                default = "" if argument.default is inspect.Parameter.empty else f"`{argument.default!r}`"
                lines.append(f"| `{name}` | {default} | {argument.doc} |")
        lines.append("")
    return "\n".join(lines)


def test_the_page_of_arguments_is_current():
    assert (ROOT / "docs" / "arguments.md").read_text(encoding="utf-8") == arguments_page()


def test_the_page_of_logged_keys_lists_those_that_are_logged():
    limits = {"cost_limit": 1, "reference_policy": make(), "reference_kl": 1, "objective_terms": {"name": entropy}}
    models = [make(TRPO, "box", target_kl=lambda _: 0), make(AdaptiveKLPPO, clip_range=0.2, clip_range_vf=1)]
    models.append(make(env=Costly(), **limits))
    logged = {key[6:] for model in models for key in model.learn(64).logger.name_to_value if key.startswith("train/")}
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "logging.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", re.sub("[<>]", "", " ".join(rows)))) == logged


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], (page.name, anchor)


if __name__ == "__main__":
    (ROOT / "docs" / "arguments.md").write_text(arguments_page(), encoding="utf-8")
