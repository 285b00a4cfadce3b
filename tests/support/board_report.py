"""Print what Chromium shows of `lottery board` as JSON: python -m tests.support.board_report RUN"""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support.browser import open_browser, read_hparams_cells, serve_board
from tests.support.commands import BIN_DIRECTORY, wait_until

if __name__ == "__main__":
    run, report = Path(sys.argv[1]), {}
    with serve_board(run) as url:
        listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"]
        second_server = [BIN_DIRECTORY / "lottery", "board", run, "--port", str(urlsplit(url).port)]
        conflict = subprocess.run(second_server, capture_output=True, text=True)
        report |= {"listening": listening, "port conflict": [conflict.returncode, conflict.stderr]}
        with open_browser() as page:
            page.goto(url)
            front = page.locator("image-card", has_text="front").locator("img")
            wait_until(lambda: front.evaluate("image => image.naturalWidth"))
            report["front width"] = front.evaluate("image => image.naturalWidth")
            report["url"] = page.url
            report["runs"] = page.locator(
                "runs-data-table tb-data-table-content-row"
            ).all_inner_texts()
            page.locator("metrics-tag-filter-component input").fill("target/loss")
            card = page.locator("scalar-card:visible", has_text="target/loss").first
            rows = card.locator("tb-data-table-content-row")
            wait_until(lambda: rows.count() >= len(list(run.glob("tensorboard/trial-*"))), 30)
            report["curves"] = rows.all_inner_texts()
            report["cells"] = read_hparams_cells(page)
            page.get_by_role("tab", name="text").click()
            (names := page.locator("tf-text-loader td")).first.wait_for()
            report["classes"] = names.all_inner_texts()[1::2]
    wait_until(lambda: not any(c.status == "LISTEN" for c in psutil.net_connections()), 10)
    print(json.dumps(report))
