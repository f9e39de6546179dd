"""`make test-floors` runs this with its other tests, to show that the old versions are in use."""

import importlib.metadata

import pytest
from packaging.version import Version

from tests.oldest import oldest_versions


@pytest.mark.parametrize(("name", "floor"), oldest_versions().items())
def test_the_oldest_version_is_the_one_in_use(name, floor):
    assert Version(importlib.metadata.version(name)) == Version(floor)
