import pytest

from report import plot


@pytest.fixture
def no_figures(monkeypatch):
    """They take longer than all else in a report."""
    monkeypatch.setattr(plot, "draw_curves", lambda *_: None)
    monkeypatch.setattr(plot, "draw_sweep", lambda *_: None)
