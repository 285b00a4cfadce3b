"""Serve `lottery board`, and read it in headless Chromium."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright


def read_hparams_cells(page: Page) -> list[str]:
    """Open the HParams tab, wait for a row, and return the text of the table's cells."""
    page.get_by_text("HParams").first.click()
    cells = page.locator("tf-hparams-table-view vaadin-grid-cell-content")
    cells.filter(has_text=re.compile("[0-9a-f]{12}")).first.wait_for()
    return [text.strip() for text in cells.all_inner_texts()]


@contextmanager
def open_browser() -> Iterator[Page]:
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield chromium.new_page(viewport={"width": 1500, "height": 1000})
        chromium.close()


@contextmanager
def serve_board(run: Path) -> Iterator[str]:
    """Run `lottery board` on `run` in a subprocess, and yield its URL."""
    command = [str(Path(sys.executable).with_name("lottery")), "board", str(run)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
