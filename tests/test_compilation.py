"""``gpuboost compile``. Its workloads run on NumPy here, because compiling them takes minutes."""

import pytest

from gpuboost import compilation
from gpuboost.backends import loop_cache
from gpuboost.cli import main


@pytest.mark.usefixtures("short_search")
def test_command_runs_every_workload_and_marks_the_cache_complete(monkeypatch, tmp_path, capsys):
    run_workloads = compilation._run_workloads
    monkeypatch.setattr(compilation, "_run_workloads", lambda device: run_workloads("numpy"))
    monkeypatch.setattr(compilation, "_N_ROWS", 48)
    monkeypatch.setattr(compilation, "_N_LARGE_ROWS", 48)
    monkeypatch.setattr(loop_cache, "get_cache_directories", lambda: [tmp_path])
    assert main(["compile"]) == 0
    assert str(tmp_path) in capsys.readouterr().out
    assert loop_cache.has_marker(loop_cache.COMPLETE_MARKER)


def test_unwritable_cache_raises(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(compilation, "_run_workloads", lambda device: None)
    monkeypatch.setattr(loop_cache, "get_cache_directories", lambda: [tmp_path / "file" / "cache"])
    with pytest.raises(PermissionError, match="GPUBOOST_CACHE_DIR"):
        compilation.compile_kernels()
