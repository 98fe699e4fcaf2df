"""Print pip constraints that pin each dependency to its minimum version in pyproject.toml."""

import re
import tomllib
from pathlib import Path

config = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
project = config["project"]
for requirements in (
    project["dependencies"],
    *project["optional-dependencies"].values(),
    config["dependency-groups"]["works-with"],
):
    for requirement in requirements:
        name, min_version = re.match(r"([\w-]+).*?>=([\d.]+)", requirement).groups()
        print(f"{name}=={min_version}")
