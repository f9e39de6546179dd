"""Running, stopping and keeping a panel's runs. `tests/browser.py` does the same in a browser."""

import base64
import contextlib
import csv
import os
import threading
import time

import pytest

import embkit as ek
from embkit._base.guards import uninterrupted

pytest.importorskip("ipywidgets")


def squares(count, power, fail):
    for x in range(count):
        if fail and x:
            raise ValueError("<b>no</b>")
        yield {"x": x, "y": x**power, "progress": (x + 1) / count}


@pytest.fixture
def panel():
    return ek.lab.panel(squares, count=(3, 9), power=[2, 3], fail=False)


def click_in_browser(button):
    button._handle_button_msg(None, {"event": "click"}, [])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_click_from_python_returns_with_its_run(panel):
    panel.controls["power"].value = 3
    panel.button.click()
    settings, records = panel.runs[-1]
    assert settings == {"count": 3, "power": 3, "fail": False}
    assert [record["y"] for record in records] == [0, 1, 8]


def test_an_error_is_shown_as_text_until_a_run_succeeds(panel):
    panel.controls["fail"].value = True
    panel.button.click()
    assert "fail = True. ValueError: &lt;b&gt;no" in panel._message.value
    assert len(panel.runs) == 1 and not panel.button.disabled
    panel.controls["fail"].value = False
    panel.button.click()
    assert len(panel.runs) == 2 and panel._message.value == ""


def test_an_error_in_the_first_run_is_raised():
    with pytest.raises(ValueError, match="no"):
        ek.lab.panel(squares, count=2, power=1.0, fail=True)
    with pytest.raises(TypeError, match="'y' must be a number"):
        ek.lab.panel(lambda: [{"x": 1, "y": "2"}])


def test_four_runs_are_plotted_and_all_are_in_the_table(panel):
    for count in range(4, 9):
        panel.controls["count"].value = count
        panel.button.click()
    assert [settings["count"] for settings, _ in panel.runs] == [5, 6, 7, 8]
    panel._clear.click()
    assert len(panel.runs) == 1
    frame = panel.to_pandas()
    assert list(frame)[:7] == ["run", "status", "count", "power", "fail", "x", "y"]
    assert frame.groupby("run").y.sum().tolist() == [5, 14, 30, 55, 91, 140]
    assert set(frame.cores) == {len(os.sched_getaffinity(0))}


def test_a_setting_and_a_field_of_one_name_both_reach_the_table():
    frame = ek.lab.panel(lambda ranks: [{"ranks": 1, "seconds": 7}], ranks=[4]).to_pandas()
    assert frame[["ranks (setting)", "ranks", "seconds"]].values.tolist() == [[4, 1, 7]]


def test_text_stays_text_in_a_page_and_a_spreadsheet(tmp_path):
    panel = ek.lab.panel(lambda text: text, text="=1+<i>")
    assert "=1+&lt;i&gt;" in panel._result.value and "<i>" not in panel._result.value
    panel = ek.lab.panel(lambda text: [{"@x": text, "y": -2}], text='="><i>')
    assert "<i>" not in panel._result.value
    panel.save(tmp_path / "runs.csv")
    (row,) = csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())
    assert (row["'@x"], row["y"]) == ("'=\"><i>", "-2")


@pytest.mark.parametrize(
    ("name", "start"), [("a.pdf", b"%PDF"), ("a.SVG", b"<?xml"), ("a.png", b"\x89PNG")]
)
def test_the_figure_is_saved_by_its_suffix(panel, tmp_path, name, start):
    panel.save(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(ValueError, match="suffix"):
        panel.save(tmp_path / "a.doc")


def test_the_saved_output_follows_the_latest_run(monkeypatch):
    saved = {}
    output = type("Output", (), {"update": lambda _, bundle, raw: saved.update(bundle)})
    monkeypatch.setattr(ek.lab._panel, "display", lambda *_, **__: output())
    panel = ek.lab.panel(squares, count=2, power=[2, 3], fail=False)
    panel.controls["power"].value = 3
    panel.button.click()
    assert base64.b64decode(saved["image/png"]).startswith(b"\x89PNG")
    assert "Run 2: count = 2, power = 3, fail = False" in saved["text/plain"]


@pytest.mark.parametrize(
    ("spec", "typed", "expected"),
    [
        (5, 2e3, 2000),
        (5, 2**60 + 1, 2**60 + 1),
        (5, 0.5, '"num keys" must be a whole number, but it is 0.5.'),
        ((5, 1, 9000), 0, '"num keys" must be a whole number from 1 to 9,000, but it is 0.'),
        ((5, 0.1, 9), 0.5, 0.5),
        ((5, 0.1, 9), -3, '"num keys" must be a number from 0.1 to 9, but it is -3.'),
    ],
)
def test_a_number_is_read_as_typed_or_refused_in_a_sentence(spec, typed, expected):
    seen = []
    spec = ek.lab.number(*spec) if isinstance(spec, tuple) else spec
    panel = ek.lab.panel(lambda num_keys: seen.append(num_keys), num_keys=spec)
    panel.controls["num_keys"].set_state({"value": typed})
    panel.button.click()
    if isinstance(expected, str):
        assert expected.replace('"', "&quot;") + "</div>" in panel._message.value and seen == [5]
    else:
        assert seen == [5, expected] and type(seen[1]) is type(expected)


def test_a_double_click_runs_once(panel, monkeypatch):
    monkeypatch.setattr(ek.lab._panel, "_DOUBLE_CLICK_SECONDS", 1000)
    for _ in range(2):
        click_in_browser(panel.button)
        wait_until(lambda: not panel.button.disabled)
    assert len(panel.runs) == 2


def stopped(panel, started):
    panel.controls["go_on"].value = True
    click_in_browser(panel.button)
    wait_until(started)
    click_in_browser(panel._stop)
    wait_until(lambda: not panel.button.disabled)
    assert panel._status.value.startswith("Stopped") and panel._message.value == ""


def test_stop_keeps_the_curve_so_far_and_lets_a_step_finish():
    inside = threading.Event()
    steps = []

    @uninterrupted
    def step():
        steps.append("begun")
        inside.set()
        time.sleep(0.2)
        steps.append("ended")

    def endless(go_on):
        yield {"x": 1, "y": 2}
        while go_on:
            step()
            time.sleep(0.01)

    panel = ek.lab.panel(endless, go_on=False)
    stopped(panel, inside.is_set)
    assert steps[-1] == "ended"
    assert panel.runs[-1] == ({"go_on": True}, [{"x": 1, "y": 2}])
    assert "Run 2 (stopped): go on = True" in panel._result.value


@pytest.mark.slow
def test_stop_ends_ranks(tmp_path):
    def rank():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(300)

    panel = ek.lab.panel(lambda go_on: go_on and ek.launch(rank, 2), go_on=False)
    stopped(panel, lambda: len(list(tmp_path.iterdir())) == 2)
    for path in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.name), 0)


def test_an_interrupt_ends_the_cell_in_one_line_and_keeps_the_curve():
    def interrupted():
        yield {"x": 1, "y": 2}
        raise KeyboardInterrupt

    panel = ek.lab.Panel(interrupted, {})
    with pytest.raises(KeyboardInterrupt) as caught:
        panel._open()
    assert len(caught.value._render_traceback_()) == 1
    assert panel.to_pandas()[["status", "y"]].values.tolist() == [["stopped", 2]]


def test_stop_works_even_if_the_function_swallows_it():
    inside = threading.Event()

    def stubborn(go_on):
        yield {"x": 0, "y": 0}
        while go_on:
            with contextlib.suppress(KeyboardInterrupt):
                inside.set()
                time.sleep(0.3)
            yield {"x": 1, "y": 2}

    panel = ek.lab.panel(stubborn, go_on=False)
    stopped(panel, inside.is_set)
    assert len(panel.runs) == 2


def test_a_run_that_cannot_be_drawn_leaves_the_panel_working():
    panel = ek.lab.panel(lambda y: [{"x": 1, "y": y}] * 2, y=1.0)
    for y, status in [(1.7e308, "Failed"), (2.0, "Ran in")]:
        panel.controls["y"].value = y
        panel.button.click()
        assert panel._status.value.startswith(status)
    assert [settings["y"] for settings, _ in panel.runs] == [1, 2]


def test_a_run_may_have_no_records_and_an_infinite_setting():
    panel = ek.lab.panel(lambda max_norm: iter([]), max_norm=float("inf"))
    assert panel.runs == [({"max_norm": float("inf")}, [])]
    assert panel._status.value.endswith("with no records")
