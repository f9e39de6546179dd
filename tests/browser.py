"""The notebooks in a real JupyterLab, by `make test-browser`.

EMBKIT_NOTEBOOKS is a glob of those to try, by default the third. With EMBKIT_SCREENSHOTS set to a
folder, each panel is pictured there.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

SOURCE = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(path.name for path in SOURCE.glob(os.environ.get("EMBKIT_NOTEBOOKS", "03*")))
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
}
expect.set_options(timeout=300_000)


@pytest.fixture
def lab(tmp_path):
    """A page, and the address of a JupyterLab on loopback that serves copies of the notebooks."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("Chromium is not installed; on Debian, run `apt install chromium`")
    folder, token = shutil.copytree(SOURCE, tmp_path / "notebooks"), secrets.token_hex()
    places = ("CONFIG", "RUNTIME")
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
                yield page, f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}"
        finally:
            server.terminate()


def shown(panel):
    """The plot's pixels, and any text result."""
    canvases = "all => all.map(canvas => canvas.toDataURL())"
    return panel.locator("canvas").evaluate_all(canvases), panel.locator("pre").all_inner_texts()


def move_a_control(panel):
    if panel.locator("select").count():
        panel.locator("select").first.select_option(index=1)
    else:
        panel.locator(".noUi-handle").first.press("ArrowRight")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_panel_answers_its_controls(lab, name):
    page, address = lab
    page.goto(address.format(name))
    idle = page.locator(".jp-StatusBar-TextItem", has_text="(ipykernel) | Idle")
    expect(idle).to_be_visible()
    page.wait_for_timeout(3000)  # the kernel's first messages make it busy again
    expect(idle).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator("[data-command='runmenu:run-all']").click()
    running = page.locator(".jp-InputPrompt", has_text="*")
    expect(running.first).to_be_attached(timeout=20_000)
    expect(running).to_have_count(0)
    assert page.get_by_text("Traceback (most recent call last)").count() == 0

    buttons = (
        page.locator(".jp-OutputArea")
        .get_by_role("button", name="Run")
        .filter(has_not_text="Clear")
    )
    panels = page.locator(".jp-OutputArea-output").filter(has_text="Clear earlier runs")
    expect(buttons).to_have_count(
        (SOURCE / name).read_text().count("ek.lab.panel("), timeout=20_000
    )
    for number, (panel, button) in enumerate(zip(panels.all(), buttons.all(), strict=True)):
        panel.scroll_into_view_if_needed()
        page.wait_for_timeout(1000)
        before = shown(panel)
        move_a_control(panel)
        button.click()
        deadline = time.monotonic() + 300
        while shown(panel) == before or not panel.get_by_text("Ran in").count():
            assert time.monotonic() < deadline and not panel.get_by_text("Failed").count()
            page.wait_for_timeout(300)
        if pictures := os.environ.get("EMBKIT_SCREENSHOTS"):
            page.wait_for_timeout(1500)
            panel.screenshot(path=Path(pictures, f"{name[:2]}-{number}.png"))
