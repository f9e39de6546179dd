"""Prints the oldest version of each requirement, for `make test-floors` to install."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# torch is too large to install twice, Triton's floor has a folder of its own, and no code of ours
# imports JupyterLab.
LEFT_OUT = {"torch", "triton", "jupyterlab"}


def oldest_versions():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["lab"]
    versions = {}
    for requirement in map(Requirement, lines):
        if requirement.name not in LEFT_OUT:
            (floor,) = (each.version for each in requirement.specifier if each.operator == ">=")
            versions[requirement.name] = floor
    return versions


if __name__ == "__main__":
    for name, version in oldest_versions().items():
        print(f"{name}=={version}")
