"""The global configuration."""

from concurrent.futures import ThreadPoolExecutor

from gpuboost import config_context, get_config, set_config
from gpuboost.parameters.n_jobs import resolve_thread_count


def test_config_context_restores_previous_values():
    defaults = {"nthread": 0, "verbosity": 1, "use_rmm": False, "use_cuda_async_pool": False}
    with config_context(verbosity=0, use_rmm=True):
        assert get_config() == defaults | {"verbosity": 0, "use_rmm": True}
    assert get_config() == defaults


def test_setting_of_worker_thread_stays_in_that_thread():
    def set_thread_count():
        set_config(nthread=3, verbosity=None)
        return resolve_thread_count(None), get_config()["verbosity"]

    with config_context(verbosity=0), ThreadPoolExecutor(1) as executor:
        assert executor.submit(set_thread_count).result() == (3, 0)
        assert get_config()["nthread"] == 0
