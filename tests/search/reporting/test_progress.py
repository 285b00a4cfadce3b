"""A search's display in an emulated terminal of 80 columns."""

import re
from io import StringIO

import pyte

from tests.support.commands import invoke_lottery


class EmulatedTerminal(StringIO):
    def __init__(self):
        super().__init__()
        self.screen, self.frames = pyte.Screen(80, 50), []
        self._stream = pyte.Stream(self.screen)

    def isatty(self):
        return True

    def write(self, text):
        self._stream.feed(text.replace("\n", "\r\n"))
        self.frames.append("\n".join(line.rstrip() for line in self.screen.display))
        return super().write(text)


def test_a_terminal_shows_the_plan_then_live_progress_then_only_the_result(
    workspace, tmp_path, monkeypatch
):
    variables = {"TERM": "xterm", "COLUMNS": 80, "LINES": 50, "LOTTERY_CACHE": tmp_path / "cache"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("search.reporting.monitor._REFRESH_SECONDS", 0)
    terminal = EmulatedTerminal()

    invoke_lottery("search", workspace / "spec.toml", "--trials=2", cwd=tmp_path, terminal=terminal)

    panel = r"left\n1 of 1 worker busy, [1-9][\d,]* images a second.*so far:.* recommended"
    assert any(re.search(panel, frame, re.DOTALL) for frame in terminal.frames)
    plan = "Data: 60 train.*Schedule: .*Budget: 2 trials.*Run: results/spec"
    assert re.search(f"{plan}.* recommended.*lottery export", terminal.frames[-1], re.DOTALL)
    assert "busy" not in terminal.frames[-1]
    assert not terminal.screen.cursor.hidden
