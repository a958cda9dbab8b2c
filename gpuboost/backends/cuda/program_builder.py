"""Assemble the CUDA source of a program, and parse the signatures of its kernels.

A *stage* is a ``.cu`` file, and its *variants* are compile-time definitions: types, formulas and
integer macros. Headers are inlined, because CuPy's disk cache does not detect an edited header.
"""

import re
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuboost.codegen import structs
from gpuboost.codegen.cuda_emitter import emit_cuda_source, get_cuda_type_name
from gpuboost.codegen.tracer import FORMULA_REGISTRY, Formula, get_formula_arguments

# Importing these modules registers the formulas that kernels call.
from gpuboost.formulas import exact_sum, gain, keys, quantize, random, softmax  # noqa: F401
from gpuboost.model import packed_forest

# A fused multiply-add rounds once where NumPy rounds twice. CuPy itself adds -ftz=true.
NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")

WARP_SIZE = 32
DEFAULT_BLOCK_THREADS = 256
HISTOGRAM_THREADS = 512
PARTITION_THREADS = 512

# The macros and the structs that every program defines.
_CONSTANTS = {
    "BLOCK_THREADS": DEFAULT_BLOCK_THREADS,
    "HISTOGRAM_THREADS": HISTOGRAM_THREADS,
    "PARTITION_THREADS": PARTITION_THREADS,
    "NO_SPLIT": gain.NO_SPLIT,
    **{name: value for name, value in vars(structs).items() if type(value) is int},
}
_STRUCTS = {
    "Feature": structs.FEATURE,
    "TreeParams": structs.TREE_PARAMS,
    "Node": structs.NODE,
    "SplitCandidate": structs.SPLIT_CANDIDATE,
    "HistogramTask": structs.HISTOGRAM_TASK,
    "Split": structs.SPLIT,
    "RoundState": structs.ROUND_STATE,
    "LossParams": structs.LOSS_PARAMS,
    "PackedTree": packed_forest.PACKED_TREE,
    "PackedFeature": packed_forest.PACKED_FEATURE,
}
_SCALAR_DTYPES = {get_cuda_type_name(np.dtype(code), {}): np.dtype(code) for code in "BHIQiqfd"}
# Groups: the block size macro, the kernel name, the parameter list.
_KERNEL_PATTERN = re.compile(r"^KERNEL\((\w+)\) (\w+)\(([^)]*)\)", re.MULTILINE)
# Groups: the element type, `*` for a pointer, the parameter name.
_PARAMETER_PATTERN = re.compile(r"\s*(?:const )?(?:Atomic<)?(\w+)>?(\*?) (\w+)")


class KernelParameter(NamedTuple):
    name: str
    dtype: np.dtype
    is_array: bool


class KernelSignature(NamedTuple):
    threads_per_block: int
    parameters: tuple[KernelParameter, ...]


@dataclass(frozen=True, eq=False)
class CudaProgram:
    """Self-contained CUDA source, and the signature of each kernel by name."""

    source: str
    signatures: dict[str, KernelSignature]
    profile_label: str = ""  # replaces an elementwise kernel's name in profiles


def get_kernel_directory() -> Any:
    """Return ``cuda_kernels``: inside the package when installed, and beside it in a checkout."""
    installed_directory = resources.files("gpuboost") / "cuda_kernels"
    if installed_directory.is_dir():
        return installed_directory
    return Path(__file__).parents[3] / "cuda_kernels"


def _read_source(file_name: str) -> str:
    """Return the text of a kernel file, with its includes expanded and ``#line`` directives."""
    source = (get_kernel_directory() / file_name).read_text(encoding="utf-8")
    source = f'#line 1 "{file_name}"\n{source}'
    return re.sub(r'#include "(.*)"', partial(_expand_include, file_name), source)


def _expand_include(parent_file_name: str, include: re.Match) -> str:
    line_number = include.string.count("\n", 0, include.start())
    return f'{_read_source(include[1])}#line {line_number} "{parent_file_name}"'


def _emit_type_definition(type_name: str, dtype: np.dtype) -> str:
    """Return a struct for a structured ``dtype``, and otherwise a typedef."""
    if not dtype.names:
        return f"typedef {get_cuda_type_name(dtype, {})} {type_name};"
    members = "".join(f" {get_cuda_type_name(dtype[field], {})} {field};" for field in dtype.names)
    alignment = "alignas(16) " if dtype.itemsize == 16 else ""  # so that one load fetches it
    size_check = f'static_assert(sizeof({type_name}) == {dtype.itemsize}, "");'
    return f"struct {alignment}{type_name} {{{members} }};\n{size_check}"


def _parse_signatures(
    source: str, types: dict[str, np.dtype], macros: dict[str, Any]
) -> dict[str, KernelSignature]:
    """Return the signature of each ``KERNEL`` in ``source``, by name."""
    dtypes = _SCALAR_DTYPES | types
    block_sizes = {"WARP_SIZE": WARP_SIZE} | macros
    signatures = {}
    for block_size_macro, kernel_name, parameter_list in _KERNEL_PATTERN.findall(source):
        parameters = []
        for declaration in parameter_list.split(","):
            type_name, pointer, parameter_name = _PARAMETER_PATTERN.findall(declaration)[0]
            parameters.append(KernelParameter(parameter_name, dtypes[type_name], bool(pointer)))
        threads_per_block = int(block_sizes[block_size_macro])
        signatures[kernel_name] = KernelSignature(threads_per_block, tuple(parameters))
    return signatures


def build_program(body: str, variants: dict[str, Any]) -> CudaProgram:
    """Return the program that consists of the common headers, generated code and ``body``.

    ``variants`` defines names that ``body`` uses: a dtype becomes a type, a formula becomes a
    device function, and an integer or a bool becomes a macro.
    """
    types = dict(_STRUCTS)
    formulas = dict(FORMULA_REGISTRY)
    macros = dict(_CONSTANTS)
    for name, value in variants.items():
        if isinstance(value, np.dtype):
            types[name] = value
        elif callable(value):
            formulas[name] = value
        elif isinstance(value, int):
            macros[name] = int(value)

    body = _read_source("tree.cuh") + body
    called_formulas = sorted(formulas.keys() & re.findall(r"(\w+)\(", body))
    sections = [_read_source("common.cuh"), '#line 1 "generated"']
    sections += [f"#define {name} ({value})" for name, value in macros.items()]
    sections += [_emit_type_definition(name, dtype) for name, dtype in types.items()]
    sections += [emit_cuda_source(formulas[name], name, _STRUCTS) for name in called_formulas]
    sections.append(body)
    return CudaProgram("\n".join(sections), _parse_signatures(body, types, macros))


@cache
def get_program(stage: str, **variants: Any) -> CudaProgram:
    """Return the program of ``cuda_kernels/<stage>.cu``. See ``build_program`` for ``variants``."""
    return build_program(_read_source(f"{stage}.cu"), variants)


@cache
def get_elementwise_program(formula: Formula) -> CudaProgram:
    """Return a program whose kernel ``run_elementwise`` calls ``formula`` for ``n_items`` items."""
    arguments = get_formula_arguments(formula)[1:]  # the first is the item's index
    declarations = ""
    for name, dtype, is_array in arguments:
        pointer = "*" if is_array else ""
        declarations += f", {get_cuda_type_name(dtype, _STRUCTS)}{pointer} {name}"
    body = f"""
KERNEL(BLOCK_THREADS) run_elementwise(i64 n_items{declarations}) {{
  for (i64 item = get_thread_index(); item < n_items; item += get_thread_count())
    body(item, {", ".join(argument.name for argument in arguments)});
}}"""
    return replace(build_program(body, {"body": formula}), profile_label=formula.__name__)
