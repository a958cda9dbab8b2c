"""The progress bar, and the score lines that ``verbose`` prints."""

import contextlib
import io

from gpuboost import GPUBoostRegressor
from gpuboost.engine import progress
from tests.datasets import make_linear_data

X, Y = make_linear_data(600, noise=2.0)


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def capture_fit_stderr(stream, verbose=None, **params):
    """Fit 7 rounds with ``stream`` as stderr, and return what was written to it."""
    model = GPUBoostRegressor(n_estimators=7, **params)
    with contextlib.redirect_stderr(stream):
        model.fit(X[:400], Y[:400], eval_set=[(X[400:], Y[400:])], verbose=verbose)
    return stream.getvalue()


def test_progress_bar_is_hidden_before_display_delay(monkeypatch):
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 1000)
    assert capture_fit_stderr(FakeTerminal()) == ""


def test_progress_bar_requires_terminal_and_default_verbosity(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0)
    output = capture_fit_stderr(FakeTerminal())
    assert "7/7" in output
    assert "validation_0-rmse:" in output
    assert capture_fit_stderr(io.StringIO()) == ""
    assert capture_fit_stderr(FakeTerminal(), verbose=False) == ""
    assert capture_fit_stderr(FakeTerminal(), verbosity=0) == ""
    assert capsys.readouterr().out == ""


def test_verbose_period_prints_periodic_and_last_rounds(capsys):
    capture_fit_stderr(io.StringIO(), verbose=4)
    assert [line[:3] for line in capsys.readouterr().out.splitlines()] == ["[0]", "[4]", "[6]"]
