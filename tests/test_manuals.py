"""The code in the manuals runs as it stands."""

import pathlib
import re

import pytest

DOCS = pathlib.Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["actions-and-environments", "export", "masks-and-memory"])
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(block, namespace)
    assert namespace["model"].num_timesteps > 0
