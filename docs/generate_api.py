"""Generate docs/api.md from the docstrings, and the tables of docs/parameters.md.

Run ``python docs/generate_api.py`` after changing a public docstring or a parameter declaration.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from numpydoc.docscrape import NumpyDocString

import gpuboost
import gpuboost.dask
import gpuboost.distributed
from gpuboost.data.categories import Categories
from gpuboost.data.dataset import Dataset
from gpuboost.estimators.base import Estimator
from gpuboost.estimators.params import ESTIMATOR_PARAMETERS
from gpuboost.explain.explanation import Explanation, Reason
from gpuboost.parameters.declaration import Parameter, get_declared_fields
from gpuboost.parameters.model_params import MODEL_PARAMETERS, ModelParams
from gpuboost.parameters.runtime_params import COMPATIBILITY_PARAMETERS, RUNTIME_PARAMETERS

DOCS_DIRECTORY = Path(__file__).parent
# Users receive instances of these classes, so the constructors are not documented.
RESULT_CLASSES = (Categories, Explanation, Reason, gpuboost.distributed.LazyExplanation)
# `Dataset` is internal, except for the methods of XGBoost that `DMatrix` inherits from it.
_PUBLIC_DATASET_MEMBERS = {"num_row", "set_label", "set_weight", "set_base_margin", "set_group"}
_INTERNAL_MEMBERS = {
    "Booster.model",
    "DMatrix.release_caches",
    "DaskDMatrix.assign_workers",
    "DaskDMatrix.get_worker_assignment",
    "Explanation.concatenate",
    "Explanation.get_feature_value",
    "LearningRateScheduler.align_to_first_round",
}
_HEADER = """\
# API reference

<!-- Generated from the docstrings by docs/generate_api.py. Do not edit. -->

`help()` shows the same text. The example of a method or property continues the example of its
class, and uses the names defined there. [Parameters](parameters.md) lists the training
parameters."""
_SHARED_METHODS_HEADER = """\
## Shared estimator methods

All estimators have these methods and properties,
unless their own sections redefine them. They also inherit `get_params` and metadata routing from
scikit-learn. The examples continue the example of `GPUBoostRegressor`."""


def get_public_objects() -> dict[str, Any]:
    """Return the public classes and functions by import path, including aliases."""
    objects = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (gpuboost, gpuboost.callback, gpuboost.distributed, gpuboost.dask)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    # These subclasses add nothing, so they are documented as aliases.
    objects |= {
        f"gpuboost.{cls.__name__}": gpuboost.DMatrix
        for cls in (gpuboost.QuantileDMatrix, gpuboost.ExtMemQuantileDMatrix)
    }
    return objects | {
        f"{cls.__module__}.{cls.__name__}": cls for cls in (Categories, Explanation, Reason)
    }


def get_public_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties that gpuboost defines for ``cls``, by name."""
    members: dict[str, Any] = {}
    if issubclass(cls, gpuboost.XGBModel):  # its members are those of a GPUBoost estimator
        return members
    for base in cls.__mro__:
        if not base.__module__.startswith("gpuboost."):
            continue
        for name, member in vars(base).items():
            is_documented_dunder = name == "__getitem__" and member.__doc__
            if name.startswith("_") and not is_documented_dunder:
                continue
            if f"{base.__name__}.{name}" in _INTERNAL_MEMBERS:
                continue
            if base is Dataset and name not in _PUBLIC_DATASET_MEMBERS:
                continue
            if inspect.isfunction(member) or isinstance(member, property | cached_property):
                members.setdefault(name, member)
    return members


def _format_signature(name: str, function: Any) -> str:
    """Omit ``self``, and the annotations, whose text depends on the Python version."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def _format_docstring(api_object: Any, has_parameter_list: bool = True) -> Iterator[str]:
    """Yield the Markdown blocks of a docstring."""
    docstring = NumpyDocString(inspect.getdoc(api_object))
    yield "\n".join(docstring["Summary"])
    yield "\n".join(docstring["Extended Summary"])
    for section in ("Parameters", "Attributes", "Returns", "Raises"):
        if not docstring[section] or (section == "Parameters" and not has_parameter_list):
            continue
        yield f"**{section}**"
        entries = []
        for name, type_description, description in docstring[section]:
            title = type_description
            if name:
                title = f"`{name}` ({type_description})" if type_description else f"`{name}`"
            entries.append(f"- {title}: {' '.join(filter(None, description))}")
        yield "\n".join(entries)
    yield "\n".join(docstring["Notes"])
    if docstring["Examples"]:
        example = re.sub(r" +# doctest: .*", "", "\n".join(docstring["Examples"]))
        yield f"```pycon\n{example}\n```"


def _format_members(class_name: str, members: Mapping[str, Any]) -> Iterator[str]:
    for name, member in members.items():
        if member.__doc__:  # an override without a docstring is listed under its base class
            yield f"### `{class_name}.{name}`"
            if inspect.isfunction(member):
                yield _format_signature(name, member)
            yield from _format_docstring(member)


def _format_object(api_object: Any) -> Iterator[str]:
    name = api_object.__name__
    is_estimator = inspect.isclass(api_object) and issubclass(api_object, Estimator)
    if is_estimator:
        yield f"`{name}(**params)`, with the [training parameters](parameters.md) as keywords."
    elif api_object not in RESULT_CLASSES:
        yield _format_signature(name, api_object)
    yield from _format_docstring(api_object, has_parameter_list=not is_estimator)
    if is_estimator:
        yield "See also the [shared estimator methods](#shared-estimator-methods)."
    if inspect.isclass(api_object):
        members = get_public_members(api_object)
        if is_estimator:
            members = {key: member for key, member in members.items() if key in vars(api_object)}
        yield from _format_members(name, members)


def _format_link(path: str) -> str:
    return f"[`{path}`](#{path.replace('.', '').lower()})"


def _convert_inline_code(text: str) -> str:
    """Convert the double backticks of reStructuredText, but not code fences, to Markdown."""
    return re.sub(r"(?<!`)``(?!`)", "`", text)


def generate_api_page() -> str:
    """Return the content of api.md."""
    objects = get_public_objects()
    blocks = [_HEADER, "\n".join(f"- {_format_link(path)}" for path in objects)]
    canonical_paths: dict[Any, str] = {}
    for path, api_object in objects.items():
        blocks.append(f"## `{path}`")
        if api_object in canonical_paths:
            blocks.append(f"An alias of {_format_link(canonical_paths[api_object])}.")
        else:
            canonical_paths[api_object] = path
            blocks.extend(_format_object(api_object))
    blocks.append(_SHARED_METHODS_HEADER)
    blocks.extend(_format_members("model", get_public_members(Estimator)))
    return _convert_inline_code("\n\n".join(filter(None, blocks))) + "\n"


def _format_parameter_table(parameters: Mapping[str, Parameter]) -> str:
    lines = ["| Parameter | Type and default | Description |", "|---|---|---|"]
    for name, parameter in parameters.items():
        lines.append(f"| `{name}` | {parameter.type_description} | {parameter.description} |")
    return _convert_inline_code("\n".join(lines))


def generate_parameters_page() -> str:
    """Return the content of parameters.md, with the table between each pair of markers replaced."""
    boosting_parameters = get_declared_fields(ModelParams)
    objective_names = sorted(MODEL_PARAMETERS.keys() - boosting_parameters.keys())
    tables = {
        "boosting": boosting_parameters,
        "objective": {name: MODEL_PARAMETERS[name] for name in objective_names},
        "runtime": RUNTIME_PARAMETERS,
        "estimator": ESTIMATOR_PARAMETERS | gpuboost.GPUBoostClassifier._extra_parameters,
        "compatibility": COMPATIBILITY_PARAMETERS,
    }
    page = (DOCS_DIRECTORY / "parameters.md").read_text(encoding="utf-8")
    end_marker = "<!-- End of generated table -->"
    for name, parameters in tables.items():
        start_marker = f"<!-- Generated by docs/generate_api.py: {name} parameters -->"
        start = page.index(start_marker) + len(start_marker)
        end = page.index(end_marker, start)
        page = f"{page[:start]}\n\n{_format_parameter_table(parameters)}\n\n{page[end:]}"
    return page


def generate_pages() -> dict[Path, str]:
    """Return the content of each generated file, by path."""
    return {
        DOCS_DIRECTORY / "api.md": generate_api_page(),
        DOCS_DIRECTORY / "parameters.md": generate_parameters_page(),
    }


if __name__ == "__main__":
    for page_path, content in generate_pages().items():
        page_path.write_text(content, encoding="utf-8")
