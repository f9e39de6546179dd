"""`make test-floors` runs these and some other tests, under the oldest allowed versions."""

import importlib.metadata

import pytest
from packaging.version import Version
from typer.testing import CliRunner

from embkit._cli import app
from tests.oldest import oldest_versions


@pytest.mark.parametrize(("name", "floor"), oldest_versions().items())
def test_the_oldest_version_is_the_one_in_use(name, floor):
    assert Version(importlib.metadata.version(name)) == Version(floor)


@pytest.mark.parametrize("command", ["", "train", "score", "inspect", "bench"])
def test_the_help_shows(command):
    result = CliRunner().invoke(app, f"{command} --help")
    assert result.exit_code == 0 and "Usage" in result.output
