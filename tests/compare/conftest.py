import types

import pytest

from sb3_trust.compare import comparison, plots, pool


@pytest.fixture
def quick(monkeypatch):
    """Runs train in this process, and plots are not drawn: both would take seconds. Probes keep their processes."""

    def execute(calls, jobs, logs, *_):
        for log in logs:
            log.touch()
        return [pool.Outcome(call(), None) for call in calls]

    monkeypatch.setattr(comparison, "pool", types.SimpleNamespace(execute=execute))
    monkeypatch.setattr(plots, "save", lambda figure, path: None)
