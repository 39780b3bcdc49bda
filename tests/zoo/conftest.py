import sys

import matplotlib
import pytest

from sb3_trust.__main__ import main

matplotlib.use("agg")


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    return lambda command: main(["zoo", *command.split()])
