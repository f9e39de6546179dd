"""A program written against a release still finds every name, argument and flag."""

import importlib.util
import json
from pathlib import Path

import pytest

from tests.release import interface

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/d99296d.json").read_text())
HAS_LAB = importlib.util.find_spec("ipywidgets") is not None


def breaks(old, new):
    """Why a call that fitted the old arguments might not fit the new."""

    def positional(arguments):
        return [each for each in arguments if "POSITIONAL" in each]

    def is_kept(each):  # A flag that was needed may get a default.
        is_needed_flag = each.startswith("--") and each.endswith(" required")
        return each in new or (is_needed_flag and each.split()[0] in [n.split()[0] for n in new])

    found = [f"lost {each}" for each in old if not is_kept(each)]
    if positional(new)[: len(positional(old))] != positional(old):
        found.append("positions changed")
    added = [each for each in new if each not in old and " VAR_" not in each]
    return found + [f"needs {each}" for each in added if each.endswith(" required")]


def test_no_name_or_argument_is_lost():
    today = interface.names([m for m in interface.MODULES if HAS_LAB or m != ".lab"])
    released = {n: a for n, a in RELEASED["names"].items() if HAS_LAB or ".lab." not in n}
    assert sorted(released.keys() - today.keys()) == []
    assert {n: breaks(old, today[n]) for n, old in released.items() if breaks(old, today[n])} == {}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_no_flag_is_lost(command):
    assert breaks(RELEASED["flags"][command], interface.flags()[command]) == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda a: None,
        lambda b=1, a=0: None,
        lambda a, b=2: None,
        lambda a, *, b=1: None,
        lambda a, b=1, *, c: None,
        lambda a, c=0, b=1: None,
    ],
)
def test_a_break_would_be_seen(changed):
    old = interface._arguments(lambda a, b=1: None)
    assert breaks(old, interface._arguments(changed))
    assert not breaks(old, interface._arguments(lambda a, b=1, c=2, *, d=3: None))
