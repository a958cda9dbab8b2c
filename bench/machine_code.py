"""Compile CUDA kernels with NVRTC, which requires no GPU or driver, and analyze the output."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from gpuboost.backends.cuda.program_builder import NVRTC_OPTIONS

_ATOMICS_PER_VALUE = 2  # one for the gradient and one for the hessian


class CompiledProgram(NamedTuple):
    """The outputs of NVRTC. ``log`` includes the resource usage that ptxas reports."""

    log: str
    ptx: str
    cubin: bytes


class Branch(NamedTuple):
    """A branch instruction, as two indices into the list of instructions."""

    next_index: int  # of the instruction after the branch
    target_index: int


@cache
def compile_program(source: str, architecture: str) -> CompiledProgram:
    """Compile ``source`` for an ``architecture`` such as "sm_90".

    The options are those of the CUDA backend, plus ``-ftz=true``, which CuPy adds. A compilation
    error raises ``RuntimeError`` with the log.
    """
    from cuda.bindings import nvrtc

    options = [*NVRTC_OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # a cache hit logs no resource usage
    encoded_options = [option.encode() for option in options]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"stage.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded_options), encoded_options)

    def read_output(get_size: Callable[..., Any], copy_output: Callable[..., Any]) -> bytes:
        _, n_bytes = get_size(program)
        buffer = b" " * n_bytes
        copy_output(program, buffer)
        return buffer

    log = read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(log)
    ptx = read_output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
    cubin = read_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    nvrtc.nvrtcDestroyProgram(program)
    return CompiledProgram(log, ptx, cubin)


def parse_resource_usage(program: CompiledProgram) -> dict[str, dict[str, int]]:
    """Return each kernel's register count and its stack size in bytes, which includes spills."""
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack.*?Used (\d+)"
    return {
        kernel_name: {"registers": int(n_registers), "spilled": int(stack_bytes)}
        for kernel_name, stack_bytes, n_registers in re.findall(pattern, program.log, re.DOTALL)
    }


def find_disassembler() -> str | None:
    """Return the path of nvdisasm from its wheel or from ``PATH``, or None if it is in neither."""
    for distribution in metadata.distributions(name="nvidia-cuda-nvdisasm"):
        for file in distribution.files or ():
            if file.name == "nvdisasm":
                return str(file.locate())
    return shutil.which("nvdisasm")


def _disassemble_cubin(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "stage.cubin").write_bytes(cubin)
        command = [str(find_disassembler()), "-c", "stage.cubin"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    return process.stdout


def _parse_assembly(assembly: str) -> tuple[list[str], list[Branch]]:
    """Return the instructions and the branches in the output of nvdisasm."""
    instructions: list[str] = []
    label_indices = {}
    unresolved_branches = []
    pattern = r"^(\.L_\w+):|/\*[0-9a-f]{4}\*/\s+(.*);"
    for label, instruction in re.findall(pattern, assembly, re.MULTILINE):
        if label:
            label_indices[label] = len(instructions)
            continue
        instructions.append(instruction)
        for target_label in re.findall(r"BRA.*\((\.L_\w+)\)", instruction):
            unresolved_branches.append((len(instructions), target_label))
    branches = [Branch(index, label_indices[label]) for index, label in unresolved_branches]
    return instructions, branches


def analyze_histogram_loop(program: CompiledProgram, values_per_iteration: int) -> dict[str, float]:
    """Count the instructions of the histogram kernel's loop over the rows of a tile.

    That loop is the shortest one with enough shared-memory atomics (``ATOMS``) for
    ``values_per_iteration`` feature values. The counts exclude the rarely taken path that adds a
    large gradient pair to the global histogram (``RED``). Compare-and-swap instructions are counted
    over the whole program.
    """
    instructions, branches = _parse_assembly(_disassemble_cubin(program.cubin))

    def count_opcode(opcode: str, indices: Iterable[int]) -> int:
        return sum(1 for index in indices if opcode in instructions[index])

    # A backward branch gives the range of a loop. A forward branch gives an empty range.
    loops = [range(branch.target_index, branch.next_index) for branch in branches]
    min_atomic_count = _ATOMICS_PER_VALUE * values_per_iteration
    row_loop = min(
        (loop for loop in loops if count_opcode("ATOMS", loop) >= min_atomic_count), key=len
    )
    hot_indices = set(row_loop)
    for branch in branches:
        if branch.next_index not in row_loop:
            continue
        skipped_indices = range(branch.next_index, branch.target_index)
        if count_opcode("RED", skipped_indices) and not count_opcode("ATOMS", skipped_indices):
            hot_indices -= set(skipped_indices)
    n_atomics = count_opcode("ATOMS", hot_indices)
    return {
        "atomics per value": n_atomics / values_per_iteration,
        "instructions per value": round(_ATOMICS_PER_VALUE * len(hot_indices) / n_atomics, 1),
        "compare-and-swaps": count_opcode(".CAS", range(len(instructions))),
    }
