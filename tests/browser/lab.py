"""A real JupyterLab on loopback, driven in the system's Chromium."""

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
import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
needs_chromium = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no Chromium on the PATH")
PATIENCE = 90_000
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_RUN = """([index, command]) => {
    window.cellIsDone = false;
    jupyterapp.shell.currentWidget.content.activeCellIndex = index;
    jupyterapp.commands.execute(command).finally(() => { window.cellIsDone = true; });
}"""
_READY = "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
# Keeps the ids of the widgets' messages that the kernel has not finished with, and the time of the last change to them.
_FOLLOW_WIDGET_MESSAGES = """() => {
    const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
    const messages = window.widgetMessages = {unanswered: new Set(), changedAt: 0, quietFrames: 0};
    kernel.anyMessage.connect((_, {msg: {header, parent_header, content}, direction}) => {
        if (direction === "send" && header.msg_type === "comm_msg")
            messages.unanswered.add(header.msg_id);
        else if (content.execution_state !== "idle" || !messages.unanswered.delete(parent_header.msg_id))
            return;
        messages.changedAt = performance.now();
        messages.quietFrames = 0;
    });
    // A restart, or an upload that is too large, drops the connection and the answers with it.
    kernel.connectionStatusChanged.connect(() => messages.unanswered.clear());
}"""
# The Workbench scrolls 100 ms after an answer. Counting frames lets a slow page draw what it has received.
_SETTLED = """() => {
    const isQuiet = !widgetMessages.unanswered.size && performance.now() - widgetMessages.changedAt > 150;
    widgetMessages.quietFrames = isQuiet ? widgetMessages.quietFrames + 1 : 0;
    return widgetMessages.quietFrames > 3;
}"""


class Notebook:
    def __init__(self, page, cells, path, address):
        self.page, self._cells, self.path, self._address = page, list(cells), path, address

    def another(self, name, cells):
        """A second notebook in the same folder and server, with a page and a kernel of its own."""
        browser = self.page.context.browser
        return _opened(browser, self._address, self.path.with_name(name), cells, self.page.viewport_size)

    def output(self, name):
        return self.page.locator(".jp-CodeCell").nth(self._cells.index(name)).locator(".jp-Cell-outputArea")

    def shows(self, name, text):
        """Wait until the cell's output has this text where a reader sees it."""
        expect(self.output(name)).to_contain_text(text, use_inner_text=True)

    def settle(self):
        """Wait until the kernel has answered every click and entry, as a person does before the next one.

        A late answer moves the button that is about to be clicked, or rewrites the box that is being filled.
        """
        self.page.wait_for_function(_SETTLED, polling="raf")

    def enter(self, name, label, text):
        box = self.output(name).get_by_label(label, exact=True)
        box.fill(text)
        box.press("Enter")

    def edit(self, name, code):
        change = "([index, code]) => jupyterapp.shell.currentWidget.model.cells.get(index).sharedModel.setSource(code)"
        self.page.evaluate(change, [self._cells.index(name), code])

    def clear(self, name):
        remove = "index => jupyterapp.shell.currentWidget.model.cells.get(index).outputs.clear()"
        self.page.evaluate(remove, self._cells.index(name))

    def run_all(self, *, wait=True):
        self.page.evaluate(_RUN, [0, "notebook:run-all-cells"])
        if wait:
            self.until_idle()

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.page.wait_for_function(_READY)

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def reload(self):
        self.page.reload()
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.context?.isReady")

    def run(self, name, *, wait=True):
        """Run the cell of this name, and return its output area."""
        self.page.evaluate(_RUN, [self._cells.index(name), "notebook:run-cell"])
        if wait:
            self.until_idle()
        return self.output(name)

    def until_idle(self):
        self.page.wait_for_function("window.cellIsDone")

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => window.jupyterapp.commands.execute(name, args)", [name, arguments])


def _opened(browser, address, path, cells, viewport):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    content = [nbformat.v4.new_code_cell(code) for code in cells.values()]
    nbformat.write(nbformat.v4.new_notebook(cells=content, metadata=kernel), path)
    page = browser.new_page(viewport=viewport)
    page.set_default_timeout(PATIENCE)
    page.goto(address.format(path.name))
    page.wait_for_function(_READY)
    page.evaluate(_FOLLOW_WIDGET_MESSAGES)
    opened = Notebook(page, cells, path, address)
    if page.locator("#filebrowser").is_visible():
        opened.command("application:toggle-left-area")
    return opened


@contextlib.contextmanager
def open_notebook(folder: Path, cells: dict[str, str], *, width=1000, height=1400, base_url="/"):
    private = folder / ".jupyter"
    settings = {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    }
    for name, values in settings.items():
        file = private / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex()
    env = (
        os.environ | {f"JUPYTER_{kind}_DIR": str(private) for kind in ("CONFIG", "RUNTIME")} | {"JUPYTER_TOKEN": token}
    )
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += [f"--ServerApp.base_url={base_url}"]
    with (
        (private / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as server,
    ):
        try:
            while not (found := [path for path in private.glob("jpserver-*.json") if path.stat().st_size]):
                assert server.poll() is None, (private / "log").read_text()
                time.sleep(0.2)
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
                expect.set_options(timeout=PATIENCE)
                address = f"{json.loads(found[0].read_text())['url']}doc/tree/{{}}?token={token}"
                yield _opened(browser, address, folder / "try.ipynb", cells, {"width": width, "height": height})
        finally:
            server.terminate()
