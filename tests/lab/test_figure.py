"""What a panel draws."""

import itertools
from xml.etree import ElementTree

import pytest

import embkit as ek

pytest.importorskip("ipywidgets")


def plot_of(fn, num_runs=1):
    panel = ek.lab.panel(fn, scale=(1, 9))
    for scale in range(2, num_runs + 1):
        panel.controls["scale"].value = scale
        panel.button.click()
    plot = ek.lab._figure.Plot(panel.runs, panel._title)
    root = ElementTree.fromstring(plot.rendered("svg"))
    return plot, [each.text for each in root.iter("{http://www.w3.org/2000/svg}text")]


def test_a_figure_names_its_finding_series_runs_and_machine():
    def curves(scale):
        """More is more."""
        return [{"x": x, "y": scale * x, "series": name} for name in "ab" for x in (1, 2)]

    plot, texts = plot_of(curves, num_runs=2)
    assert [list(line.get_ydata()) for line in plot.figure.axes[0].lines] == [[2, 4], [1, 2]] * 2
    assert {"More is more", "a", "b", "Run 1: scale = 1", "Run 2: scale = 2"} <= set(texts)
    assert any(text.startswith("Machine: ") for text in texts)


def test_repeats_become_a_mean_and_a_range():
    values = [0.7, 0.71, 0.75]
    plot, _ = plot_of(lambda scale: [{"x": 0.1 + 0.2, "AUC": v, "seed": 0} for v in values])
    (spot,) = plot.spots()
    assert spot.text == "run 1\nx: 0.3\nAUC: 0.72 (0.7 to 0.75)"


def test_bars_of_many_runs_stay_thick_and_their_labels_apart():
    def bars(scale):
        return [{"x": "", "ms": scale + n, "series": f"contender {n}"} for n in range(8)]

    plot, _ = plot_of(bars, num_runs=4)
    (axes,) = plot.figure.axes
    boxes = [label.get_window_extent() for label in axes.get_yticklabels()]
    assert len(boxes) == 32 and not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    assert min(bar.get_window_extent().height for bar in axes.patches) > 0.15 * plot.figure.dpi


def test_a_whole_bar_answers_the_pointer():
    plot, _ = plot_of(lambda scale: [{"x": "a", "ms": 1}, {"x": "b", "ms": 4}])
    first, second = plot.spots()
    assert second.right - second.left == pytest.approx(4 * (first.right - first.left))
    assert first.left == second.left and first.top < second.top


@pytest.mark.parametrize("x", [1, r"$\broken$"])
def test_text_is_not_mathematics(x):
    text = r"_$\broken$ <&>"
    _, texts = plot_of(lambda scale: [{text: x, "ms": 2.5, "series": text + "\0"}])
    assert text + " " in texts


def test_values_that_cannot_be_drawn_are_left_out():
    for x in (1, "a"):
        plot, _ = plot_of(lambda scale, x=x: [{"x": x, "y": float("nan"), "z": 1}])
        assert len(plot.spots()) == 1


def test_tiny_values_keep_their_tick_labels():
    _, texts = plot_of(lambda scale: [{"eps": 10.0**-n, "y": n} for n in range(13, 18)])
    assert "1e-15" in texts
