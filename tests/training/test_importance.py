import pytest

import embkit as ek
from tests.models.test_din import trained_on_matches

pytestmark = pytest.mark.xdist_group("din")


def test_only_the_slots_that_decide_the_label_matter(fast_device):
    lost = ek.slot_importance(*trained_on_matches(fast_device))
    assert min(lost["movie"], lost["history"]) > 0.35 and abs(lost["noise"]) < 0.02


def test_slots_can_be_scored_as_a_group(fast_device):
    lost = ek.slot_importance(*trained_on_matches(fast_device), {"both": ["movie", "history"]})
    assert lost["both"] > 0.35


def test_an_unknown_slot_is_named(fast_device):
    with pytest.raises(ValueError, match="got 'user'"):
        ek.slot_importance(*trained_on_matches(fast_device), {"who": ["user"]})
