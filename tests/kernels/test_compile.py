"""Compile and inspect: the launches of the tour become real sm_80 and sm_90 binaries."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import use_interpreter
from tests.kernels import tour
from tests.kernels.tracer import traced_launches

ROOT = Path(__file__).parents[2]
# Kernels that probe. Their loops have no barrier: these share a ticket or turn a tile, which
# pooling does both for short bags and for long ones.
BARRIERS = {
    "_find_kernel": 0,
    "_rebuild_kernel": 0,
    "_claim_kernel": 1,
    "_pool_kernel": 10,
    "_meet_kernel": 0,
    "_count_kernel": 1,
}
ATOMIC = {*BARRIERS, "_tally_kernel", "_allot_kernel"} - {"_pool_kernel"}
PARTIAL_SUMS = ("_sum_pieces_kernel", "_sum_spans_kernel")  # Each stores one row for many it reads.
NEW_ROWS = ("_init_rows_kernel", "_publish_kernel")
pytestmark = pytest.mark.xdist_group("tour")


@pytest.fixture(scope="module")
def launches():
    distinct = {}
    with pytest.MonkeyPatch.context() as patch:
        use_interpreter(patch)
        for stop in tour.VISITS:
            distinct |= traced_launches(stop)
    # Each kernel once more with sizes of 2^31, which Triton passes as 64-bit.
    last = {launch["name"]: launch for launch in distinct.values()}.values()
    huge = [
        x | {"arguments": [2**31 if type(a) is int else a for a in x["arguments"]]} for x in last
    ]
    return [*distinct.values(), *huge]


def test_the_tour_launches_every_kernel(launches):
    from embkit_kernels import gpu

    modules = [
        importlib.import_module(f"{gpu.__name__}.{m.name}")
        for m in pkgutil.iter_modules(gpu.__path__)
    ]
    kernels = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert kernels == {launch["name"] for launch in launches}


def output_of(script, triton, *arguments, given=None):
    """Run a script of this folder with the interpreter off. JSON goes in and comes out."""
    paths = [str(ROOT / "kernels")]
    if triton == "floor":
        if "EMBKIT_TRITON_FLOOR" not in os.environ:
            pytest.skip("needs Triton 3.6.0, which `make test-floors` installs")
        paths.insert(0, os.environ["EMBKIT_TRITON_FLOOR"])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    done = subprocess.run(
        command, input=json.dumps(given), env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("triton", ["installed", "floor"])
def test_a_repeated_launch_skips_tritons_choice_and_makes_the_same_call(triton):
    pytest.importorskip("triton")
    result = output_of("record_launches.py", triton)
    assert result["found"] == result["expected"]
    assert max(result["choices"]) < len(result["found"]) / 2


@pytest.mark.parametrize(
    ("triton", "architecture"), [("installed", 90), ("floor", 80), ("floor", 90)]
)
def test_kernels_compile_well(launches, triton, architecture):
    result = output_of("compile_launches.py", triton, str(architecture), given=launches)
    assert triton != "floor" or result["version"] == "3.6.0"

    assert [(fault, report) for report in result["reports"] for fault in faults_of(report)] == []


def faults_of(report):
    name, options = report["name"], report["options"]
    if report["stack"]:
        yield "spills"
    if name in BARRIERS and (options["num_warps"] > 1 or report["barriers"] > BARRIERS[name]):
        yield "has barriers"
    if name not in ATOMIC and report["atomics"]:
        yield "has atomics"

    width = options.get("WIDTH")
    if width not in (16, 128) or options.get("START") or options.get("STOP", 16) < 16:
        return
    # An int8 row comes after its scale, and the others load no rows.
    loads_narrowly = options.get("DTYPE") == "int8" or name in NEW_ROWS
    if not (report["wide_loads"] or loads_narrowly):
        yield "has no wide load"
    # A warp that owns one narrow bag stores a single 64-byte row, a value from each lane.
    stores_one_row = name in PARTIAL_SUMS or (options.get("BAGS") == 1 and width == 16)
    if not (report["wide_stores"] or stores_one_row or name == "_weight_gradients_kernel"):
        yield "has no wide store"
