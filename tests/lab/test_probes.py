import pytest
import torch

import embkit as ek

pytest.importorskip("ipywidgets")


@pytest.mark.parametrize("load", [0.3, 0.6])
def test_probe_lengths_follow_knuth_even_for_patterned_keys(load):
    expected = (1 + 1 / (1 - load)) / 2, (1 + 1 / (1 - load) ** 2) / 2
    measured = ek.lab.probe_lengths(torch.arange(100_000) << 32, load)
    assert measured == pytest.approx(expected, rel=0.03)
