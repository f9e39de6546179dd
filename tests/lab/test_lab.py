import io

import pytest
import torch

import embkit as ek

pytest.importorskip("ipympl")


def squares(count, power, fail):
    for x in range(count):
        if fail and x:
            raise ValueError("<b>no</b>")
        yield {"x": x, "y": x**power, "progress": (x + 1) / count}


def test_a_run_is_drawn_beside_the_earlier_ones():
    panel = ek.lab.panel(squares, count=(3, 9), power=[2, 3], fail=False)
    panel.controls["power"].value = 3
    panel.button.click()
    (axes,) = panel._plot.figure.axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0, 1, 8], [0, 1, 4]]
    assert [text.get_text() for text in panel._plot.figure.legends[0].texts] == [
        "power=3",
        "power=2",
    ]


def test_an_error_is_shown_as_text_until_a_run_succeeds():
    panel = ek.lab.panel(squares, count=(3, 9), power=[2, 3], fail=False)
    panel.button.click()
    panel.controls["fail"].value = True
    panel.button.click()
    assert "ValueError: &lt;b&gt;no" in panel._message.value
    assert len(panel.runs) == 2 and not panel.button.disabled
    panel.controls["fail"].value = False
    panel.button.click()
    assert len(panel.runs) == 3 and panel._message.value == ""


def test_only_four_runs_are_kept():
    panel = ek.lab.panel(squares, count=(3, 9), power=[2, 3], fail=False)
    for _ in range(5):
        panel.button.click()
    assert len(panel.runs) == 4


def test_an_error_in_the_first_run_is_raised():
    with pytest.raises(ValueError, match="no"):
        ek.lab.panel(squares, count=2, power=1.0, fail=True)


def test_a_value_that_is_not_a_number_is_named():
    with pytest.raises(TypeError, match="'y' must be a number"):
        ek.lab.panel(lambda: [{"x": 1, "y": "2"}])


def test_the_first_run_leaves_a_picture(monkeypatch):
    shown = {}
    output = type("Output", (), {"update": lambda _, view, raw: shown.update(view)})
    monkeypatch.setattr(ek.lab._panel, "display", lambda *_, **__: output())
    ek.lab.panel(squares, count=2, power=1.0, fail=False)
    assert shown["image/png"].startswith("iVBOR")


def test_returned_text_is_escaped():
    assert "&lt;i&gt;" in ek.lab.panel(lambda text: text, text="<i>")._message.value


def test_hover_reads_a_value_and_text_is_not_mathematics():
    from matplotlib.backend_bases import MouseEvent

    text = r"$\broken$"
    panel = ek.lab.panel(lambda: [{text: text, "ms": 2.5, "series": "_" + text}])
    figure = panel._plot.figure
    figure.savefig(io.BytesIO())
    pixel = figure.axes[0].transData.transform((0, 2.45))
    figure.canvas.callbacks.process("motion_notify_event", MouseEvent("", figure.canvas, *pixel))
    tip = panel._plot._tips[figure.axes[0]]
    assert tip.get_visible() and "ms: 2.5" in tip.get_text()
    assert len(figure.legends[0].texts) == 1


@pytest.mark.parametrize("load", [0.3, 0.6])
def test_probe_lengths_follow_knuth_even_for_patterned_keys(load):
    expected = (1 + 1 / (1 - load)) / 2, (1 + 1 / (1 - load) ** 2) / 2
    assert ek.lab.probe_lengths(torch.arange(100_000) << 32, load) == pytest.approx(
        expected, rel=0.03
    )
