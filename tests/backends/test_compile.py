"""Every kernel compiles with NVRTC for each supported architecture, within its resource limits."""

import re
from collections import Counter
from pathlib import Path

import pytest

import gpuboost
from bench import gpu_counts, machine_code
from gpuboost.backends.cuda.program_builder import get_kernel_directory
from tests.backends.programs import ARCHITECTURES, list_all_programs, list_elementwise_programs

pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC's bindings are not installed")


def test_every_stage_is_compiled():
    compiled_stages = {stage for stage, _ in list_all_programs()}
    assert compiled_stages == {path.stem for path in get_kernel_directory().glob("*.cu")}


def select_programs(architecture):
    """Yield each stage's first variant, and this architecture's quarter of its other variants.

    The elementwise kernels are variants of one stage.
    """
    variant_counts = Counter()
    elementwise_programs = [("elementwise", program) for _, program in list_elementwise_programs()]
    for stage, program in [*list_all_programs(), *elementwise_programs]:
        index = variant_counts[stage]
        variant_counts[stage] += 1
        if index == 0 or ARCHITECTURES[index % len(ARCHITECTURES)] == architecture:
            yield stage, program


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile_without_warnings_or_spills(architecture, pytestconfig):
    if pytestconfig.getoption("--exhaustive"):
        programs = [*list_all_programs(), *list_elementwise_programs()]
    else:
        programs = select_programs(architecture)
    for stage, program in programs:
        log, ptx, _ = machine_code.compile_program(program.source, architecture)
        assert "warning" not in log, log
        stack_usage = re.findall(
            r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log
        )
        assert stack_usage == [("0", "0", "0")] * len(program.signatures), log
        assert set(re.findall(r"\.entry (\w+)", ptx)) == set(program.signatures)
        # Only correctly rounded arithmetic: `.rn` also forbids the assembler to fuse.
        assert not re.findall(r"\bfma\.|\.approx|div\.full|\b(?:add|sub|mul)(?:\.ftz)?\.f", ptx)
        if stage == "histograms":
            assert not re.findall(r"(?:atom|red)\S*\.shared\S*\.[a-z]64|\.cas\.", ptx)
            assert re.findall(r"(?:atom|red)\S*\.shared\S*\.add\.u32", ptx)
            # The histogram uses all of a T4's 64 KB, so there must be no static shared memory.
            report = log.split("entry function 'build_histograms'")[1].split("entry function")[0]
            assert "smem" not in report


def test_every_elementwise_kernel_is_compiled():
    """An elementwise kernel is a function whose first parameter is ``I64``, with no result."""
    compiled_names = {name for name, _ in list_elementwise_programs()}
    defined_names = set()
    for path in Path(gpuboost.__file__).parent.rglob("*.py"):
        defined_names.update(
            re.findall(r"^def (\w+)\(\s*\w+: I64,[^)]*\) -> None", path.read_text(), re.M)
        )
    assert len(defined_names) > 15
    assert compiled_names == defined_names


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_histogram_loop_is_within_register_and_instruction_limits(architecture):
    if not machine_code.find_disassembler():
        pytest.skip("nvdisasm is not installed")
    figures = gpu_counts.compute_machine_code_statistics(architecture)
    assert figures["build_histograms"]["registers"] <= 64
    assert figures["histogram loop"]["atomics per value"] == 2
    assert figures["histogram loop"]["compare-and-swaps"] == 0
    assert 3 < figures["histogram loop"]["instructions per value"] < 8
