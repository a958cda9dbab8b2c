"""SIGINT, SIGKILL and failed writes, each in a forked child process."""

import multiprocessing
import os
import signal
import sys
import threading

import pytest

from gpuboost import GPUBoostRegressor
from gpuboost.callback import TrainingCallback, TrainingCheckPoint
from tests.datasets import get_saved_model_bytes, make_linear_data

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and signals"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
X, Y = make_linear_data(20_000, 8, noise=1)


def make_regressor(n_estimators, **params):
    return GPUBoostRegressor(n_estimators=n_estimators, subsample=0.8, device="cpu", **params)


def run_in_child_process(function):
    """Returns the exit code, which is the negated signal number if a signal ended the process."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(timeout=120)
    process.kill()
    return process.exitcode


class CallAfterEpoch(TrainingCallback):
    """Calls ``function`` once, after round ``epoch``."""

    def __init__(self, epoch, function):
        self.epoch = epoch
        self.function = function

    def after_iteration(self, model, epoch, evals_log):
        if epoch == self.epoch:
            self.function()


def test_sigint_stops_fit_without_affecting_previous_model_or_later_fits():
    model = make_regressor(5).fit(X, Y)
    expected = get_saved_model_bytes(model)

    def interrupt_fits():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for delay_seconds in (0, 0.001, 0.003, 0.02):
            timer = threading.Timer(delay_seconds, os.kill, (os.getpid(), signal.SIGINT))
            model.set_params(n_estimators=10**8, callbacks=[CallAfterEpoch(3, timer.start)])
            with pytest.raises(KeyboardInterrupt):
                model.fit(X, Y)
            assert get_saved_model_bytes(model) == expected
            assert get_saved_model_bytes(make_regressor(5).fit(X, Y)) == expected

    assert run_in_child_process(interrupt_fits) == 0


def test_killed_fit_resumes_from_checkpoint_to_identical_model(tmp_path):
    expected = get_saved_model_bytes(make_regressor(30).fit(X, Y))
    kill_callback = CallAfterEpoch(17, lambda: os.kill(os.getpid(), signal.SIGKILL))
    model = make_regressor(30, callbacks=[TrainingCheckPoint(tmp_path, interval=5), kill_callback])
    assert run_in_child_process(lambda: model.fit(X, Y)) == -signal.SIGKILL
    resumed = GPUBoostRegressor(n_estimators=14).fit(X, Y, xgb_model=tmp_path / "model_15.json")
    assert get_saved_model_bytes(resumed) == expected


@pytest.mark.parametrize("is_killed", [False, True])
def test_failed_save_preserves_existing_file(is_killed, tmp_path):
    import resource  # not available on Windows

    model = make_regressor(30).fit(X, Y)
    path = tmp_path / "model.json"
    path.write_text("old")

    def save_with_file_size_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with pytest.raises(OSError, match=r"model\.json"):
            model.save_model(path)

    exit_code = run_in_child_process(save_with_file_size_limit)
    assert path.read_text() == "old"
    if is_killed:
        assert exit_code == -signal.SIGXFSZ
    else:
        assert exit_code == 0
        assert list(tmp_path.iterdir()) == [path]  # the temporary file was removed
