"""Training on a device other than the CPU, as far as that can be checked without one."""

import pathlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("check", ["agreement", "reads", "failure"])
def test_on_a_simulated_device(check):
    command = [sys.executable, "-m", "tests.devices.check", check]
    result = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
