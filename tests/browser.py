"""Panels and notebooks in a real JupyterLab, by `make test-browser`.

EMBKIT_NOTEBOOKS is a glob of the notebooks to work through, by default the third. With
EMBKIT_SCREENSHOTS set to a folder, each is pictured there in both themes.
"""

import csv
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

SOURCE = Path(__file__).parents[1] / "notebooks"
CHOSEN = os.environ.get("EMBKIT_NOTEBOOKS", "03*")
NOTEBOOKS = sorted(path.name for path in SOURCE.glob(CHOSEN) if path.is_file())
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
}
# With `endless`, or while a file of that name exists, a run goes on until it is stopped.
PANEL = """
import os, time
import embkit as ek

def bars(height, rate, endless):
    yield {"name": "first", "value": height / 3}
    while endless or os.path.exists("endless"):
        time.sleep(0.05)
        yield {"name": "later", "value": 1}

ek.lab.panel(bars, height=ek.lab.number(1, 0.1, 5000), rate=(0.0001, 0.001), endless=False)
"""
expect.set_options(timeout=60_000)


class Lab:
    """One notebook's page."""

    def __init__(self, page, address, folder):
        self.page = page
        self.address = address
        self.folder = folder
        self.panels = page.locator(".embkit-panel")

    def open(self, name):
        self.page.goto(self.address.format(name))
        idle = self.page.locator(".jp-StatusBar-TextItem", has_text="(ipykernel) | Idle")
        expect(idle).to_be_visible()
        self.page.wait_for_timeout(3000)  # The kernel's first messages make it busy again.
        expect(idle).to_be_visible()

    def menu(self, title, command):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        self.page.locator(f".lm-Menu [data-command='{command}']").click()

    def start_all(self):
        self.menu("Run", "runmenu:run-all")

    def run_all(self):
        self.start_all()
        running = self.page.locator(".jp-InputPrompt", has_text="*")
        expect(running.first).to_be_attached()
        expect(running).to_have_count(0, timeout=900_000)
        assert self.page.get_by_text("Traceback (most recent call last)").count() == 0

    def save(self, name):
        before = (self.folder / name).stat().st_mtime_ns
        self.menu("File", "docmanager:save")
        while (self.folder / name).stat().st_mtime_ns == before:
            self.page.wait_for_timeout(100)
        self.page.wait_for_timeout(500)

    def set_theme(self, theme):
        self.page.get_by_role("menuitem", name="Settings", exact=True).click()
        self.page.locator(".lm-Menu-itemLabel").get_by_text("Theme", exact=True).click()
        self.page.locator(".lm-Menu-itemLabel").get_by_text(theme, exact=True).click()
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        self.page.wait_for_timeout(2000)


@pytest.fixture
def lab(tmp_path):
    """A JupyterLab on loopback, which serves copies of the notebooks."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("Chromium is not installed; on Debian, run `apt install chromium`")
    folder = shutil.copytree(SOURCE, tmp_path / "notebooks")
    token = secrets.token_hex()
    places = ("CONFIG", "RUNTIME", "DATA")
    environment = {f"JUPYTER_{place}_DIR": str(tmp_path / place) for place in places}
    for plugin, settings in SETTINGS.items():
        path = tmp_path / f"CONFIG/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        *(f"--IdentityProvider.token={token}", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.news_url=None",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment) as server:
        try:
            while not (found := list(tmp_path.glob("RUNTIME/jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.2)
            port = json.loads(next(found[0].parent.glob("jpserver-*.json")).read_text())["port"]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium)
                page = browser.new_page(viewport={"width": 1300, "height": 1000})
                yield Lab(page, f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}", folder)
        finally:
            server.terminate()


def open_small_notebook(lab):
    cells = [nbformat.v4.new_code_cell(PANEL), nbformat.v4.new_code_cell("print('the', 'end')")]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3 (ipykernel)"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), lab.folder / "a.ipynb")
    lab.open("a.ipynb")


@pytest.fixture
def panel(lab):
    open_small_notebook(lab)
    lab.run_all()
    expect(lab.panels).to_contain_text("Ran in")
    return lab.panels


def button(panel, name):
    return panel.locator("button").filter(has_text=re.compile(f"^{name}$"))


def expect_plot(place, words):
    expect(place.locator("img:visible")).to_have_attribute("alt", re.compile(re.escape(words)))


def run_with_height(panel, typed):
    panel.locator("input[type=number]").fill(typed)
    button(panel, "Run").click()


def downloaded(lab, kind):
    with lab.page.expect_download() as download:
        lab.panels.get_by_role("link", name=kind).click()
    return Path(download.value.path()).read_bytes()


def test_a_saved_notebook_reopens_with_its_latest_plot(lab, panel):
    outputs = lab.page.locator(".jp-OutputArea").first
    run_with_height(panel, "2e3")
    expect_plot(outputs, "Run 2: height = 2000,")  # This also shows that only one is visible.
    lab.save("a.ipynb")
    lab.menu("Kernel", "kernelmenu:shutdown")
    lab.page.wait_for_timeout(2000)
    lab.page.reload()

    expect(lab.page.get_by_text("Error displaying widget")).to_be_attached()
    expect(lab.page.get_by_text("Error displaying widget")).to_be_hidden()
    expect_plot(outputs, "Run 2: height = 2000,")
    saved = nbformat.read(lab.folder / "a.ipynb", 4).cells[0].outputs[-1].data
    assert "image/png" in saved and "Run 2" in saved["text/plain"]


def test_a_double_click_runs_once_and_every_run_can_be_downloaded(lab, panel):
    button(panel, "Run").dblclick(delay=100)
    expect_plot(panel, "Run 2")
    lab.page.wait_for_timeout(2000)
    rows = list(csv.DictReader(downloaded(lab, "CSV").decode().splitlines()))
    assert [(row["run"], row["height"], row["name"]) for row in rows] == [
        ("1", "1.0", "first"),
        ("2", "1.0", "first"),
    ]
    assert rows[0]["cpu"] and rows[0]["torch"]
    assert b"Run 2: height = 1," in downloaded(lab, "SVG")
    assert downloaded(lab, "PDF").startswith(b"%PDF")


def test_a_run_outlasts_a_reload_and_stop_keeps_its_curve(lab, panel):
    lab.save("a.ipynb")
    panel.get_by_role("checkbox").check()
    button(panel, "Run").click()
    expect_plot(panel, "Run 2 (running)")
    lab.page.reload()
    expect(panel).to_contain_text("Running")
    button(panel, "Stop").click()
    expect(panel).to_contain_text("Stopped after")
    expect_plot(panel, "Run 2 (stopped): height = 1, rate = 0.0001, endless = True")


@pytest.mark.parametrize("how", ["Stop", "interrupt"])
def test_a_cells_own_run_can_be_stopped(lab, how):
    (lab.folder / "endless").touch()
    open_small_notebook(lab)
    lab.start_all()
    expect_plot(lab.panels, "Run 1 (running)")
    if how == "Stop":
        button(lab.panels, "Stop").click()
    else:
        lab.menu("Kernel", "kernelmenu:interrupt")
    expect(lab.page.get_by_text("the cells below were not run")).to_be_visible()
    expect(lab.panels).to_contain_text("Stopped after")
    expect_plot(lab.panels, "Run 1 (stopped)")
    assert lab.page.get_by_text(re.compile("Traceback|the end")).count() == 0


def test_values_are_readable_and_a_bad_one_gets_a_sentence(lab, panel):
    expect(panel.locator(".widget-readout")).to_have_text("0.0001000")
    box = panel.locator("img").bounding_box()
    lab.page.mouse.move(
        box["x"] + box["width"] / 2, panel.locator(".embkit-spot").bounding_box()["y"] + 7
    )
    tip = panel.locator(".embkit-spot:hover").evaluate(
        "e => getComputedStyle(e, '::after').content"
    )
    assert tip.endswith('value: 0.3333"')

    lab.set_theme("JupyterLab Dark")
    run_with_height(panel, "-4")
    message = panel.get_by_text('"height" must be a number from 0.1 to 5,000, but it is -4.')
    colour = message.evaluate("e => getComputedStyle(e).color")
    assert min(map(int, re.findall(r"\d+", colour)[:3])) > 200


def picture(lab, path):
    """The whole notebook, in a window made tall enough for it."""
    height = lab.page.locator(".jp-WindowedPanel-outer").evaluate("e => e.scrollHeight")
    lab.page.set_viewport_size({"width": 1300, "height": height + 200})
    lab.page.wait_for_timeout(1000)
    lab.page.locator(".jp-WindowedPanel-outer").evaluate("e => e.scrollTo(0, 0)")
    lab.page.wait_for_timeout(1500)
    lab.page.locator(".jp-Notebook").screenshot(path=path)
    lab.page.set_viewport_size({"width": 1300, "height": 1000})


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_panel_of_a_notebook_runs_again(lab, name):
    lab.open(name)
    lab.run_all()
    expect(lab.panels).to_have_count((SOURCE / name).read_text().count("ek.lab.panel("))
    for panel in lab.panels.all():
        if panel.locator("select").count():
            panel.locator("select").first.select_option(index=1)
        button(panel, "Run").click()
        second_run = panel.locator("img[alt*='Run 2']:not([alt*='running']), pre:has-text('Run 2')")
        expect(second_run).to_be_visible(timeout=600_000)
        expect(panel).to_contain_text("Ran in")
    if folder := os.environ.get("EMBKIT_SCREENSHOTS"):
        picture(lab, Path(folder, f"{name[:2]}-light.png"))
        lab.set_theme("JupyterLab Dark")
        picture(lab, Path(folder, f"{name[:2]}-dark.png"))
