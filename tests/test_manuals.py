"""The code in the manuals runs as it stands, but for training only a little."""

import pathlib
import re

import pytest
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ("actions-and-environments", "distributed", "export", "extending", "limits", "masks-and-memory", "migration")


@pytest.mark.parametrize("page", ["README", *(f"docs/{page}" for page in PAGES)])
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learn = OnPolicyAlgorithm.learn
    monkeypatch.setattr(
        OnPolicyAlgorithm,
        "learn",
        lambda model, total_timesteps, *rest, **named: learn(model, min(total_timesteps, 500), *rest, **named),
    )
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(block, namespace)
    assert namespace["model"].num_timesteps > 0
