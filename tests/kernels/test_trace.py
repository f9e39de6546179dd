"""Trace: no kernel strays or races, and the tracer does catch those that do."""

import pytest
import torch

from tests.kernels import tour
from tests.kernels.tracer import traced, traced_launches
from tests.nn import test_bag, test_hashmap
from tests.ops import test_seqpool

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.usefixtures("interpreter")


@pytest.mark.xdist_group("tour")
@pytest.mark.parametrize("stop", tour.VISITS)
def test_the_tour_is_clean(stop):
    assert traced_launches(stop)


def test_results_hold_in_any_program_order():
    cpu = torch.device("cpu")
    with traced():
        test_hashmap.test_follows_a_dict(cpu, seed=5)
        test_bag.compare_with_dense(cpu, 4, 9, 40, weighted=True)
        test_bag.test_long_bags_among_short_ones(cpu, False)
        test_seqpool.compare(cpu, seed=7, values=4, size=37, max_ids=4)


def test_bad_offsets_are_clean():
    with traced():
        test_bag.test_offsets_that_dodged_validation_stay_in_bounds(torch.device("cpu"))


@triton.jit
def planted(values, FAULT: tl.constexpr):
    lane = tl.arange(0, 4)
    mine = values + tl.program_id(0) * 4
    if FAULT == "program":
        tl.store(mine + lane, tl.load(values + lane))
    elif FAULT == "lane":
        tl.store(mine + lane, tl.load(mine + 3 - lane))
    elif FAULT == "outside":
        tl.load(mine + lane + 1)
    else:
        tl.load(mine + lane, mask=lane < 2)


@pytest.mark.parametrize("fault", ["program", "lane", "outside", "other"])
def test_planted_faults_are_found(fault):
    with traced(), pytest.raises(Exception, match=f"planted .*{fault}"):
        planted[(2,)](torch.zeros(8), FAULT=fault)
