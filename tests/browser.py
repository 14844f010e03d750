"""Real JupyterLab on loopback, driven by the Chromium on PATH.

with jupyterlab(folder) as lab:
    page = lab.open("demo", ["%load_ext nbkit", "1 + 1"])
    lab.run_all(page)
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
NO_CHROMIUM = "Chromium is not on PATH"
PATIENCE = 120  # seconds; only a hang should reach it
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    # Or cells outside the window would not be in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
        expect.set_options(timeout=PATIENCE * 250)
        try:
            yield browser
        finally:
            browser.close()


class Lab:
    def __init__(self, browser, folder, url, token):
        self.browser, self.folder, self.url, self.token = browser, folder, url, token
        # Every address outside the server that a page tried to load; none of them is fetched.
        self.outside = []
        self.errors = []

    def open(self, name, cells=None, dark=False, size=(1300, 1000), scale=1):
        """Open `name`.ipynb, first writing it if `cells` (a list of sources) is given."""
        if cells is not None:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(notebook, self.folder / f"{name}.ipynb")
        page = self.browser.new_page(
            viewport={"width": size[0], "height": size[1]},
            color_scheme="dark" if dark else "light",
            device_scale_factor=scale,
        )
        page.set_default_timeout(PATIENCE * 1000)
        page.route(lambda url: url.startswith("http") and not url.startswith(self.url), self._refuse)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.goto(f"{self.url}lab/workspaces/{secrets.token_hex(4)}/tree/{name}.ipynb?token={self.token}")
        return self._when_ready(page)

    def reload(self, page):
        page.reload()
        self._when_ready(page)

    def _when_ready(self, page):
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.info.then(() => {})")
        page.evaluate("jupyterapp.shell.collapseLeft()")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        return page

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def command(self, page, name):
        """Run one of JupyterLab's commands, and wait for it."""
        page.evaluate("name => jupyterapp.commands.execute(name).then(() => {})", name)

    def run_all(self, page):
        self.command(page, "notebook:run-all-cells")

    def cell(self, page, index):
        return page.locator(".jp-Notebook .jp-Cell").nth(index)


@contextlib.contextmanager
def jupyterlab(folder):
    """A server for the notebooks in `folder`, which reads and writes none of the user's own settings."""
    folder = Path(folder)
    home = folder / ".jupyter"
    for plugin, settings in _SETTINGS.items():
        file = home / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    places = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_DATA_DIR": "data", "JUPYTER_RUNTIME_DIR": "runtime"}
    environment = {name: str(home / place) for name, place in {**places, "IPYTHONDIR": "ipython"}.items()}
    token = secrets.token_hex(16)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        f"--ServerApp.root_dir={folder}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with open(home / "server.log", "w") as log:
        environment = {**os.environ, **environment, "JUPYTER_TOKEN": token}
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        url = _address(server, home)
        with chromium() as browser:
            yield Lab(browser, folder, url, token)
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


def _address(server, home):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError, StopIteration):
            return json.loads(next((home / "runtime").glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'server.log').read_text()}")
