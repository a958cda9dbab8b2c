"""Print pip constraints that pin each CPU dependency to its lower bound in pyproject.toml."""

import re
import tomllib
from pathlib import Path

EXTRAS = ("cli", "dask", "onnx", "plot")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = list(project["dependencies"])
for extra in EXTRAS:
    requirements += project["optional-dependencies"][extra]
# Of the test tools, only those with a stated minimum, such as the ONNX runtime.
requirements += [name for name in project["optional-dependencies"]["dev"] if ">=" in name]
for requirement in requirements:
    match = re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement)
    if match is None:
        raise SystemExit(f"{requirement!r} has no lower bound")
    print(f"{match[1]}=={match[2]}")
