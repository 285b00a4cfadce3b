import re
import subprocess
from pathlib import Path

from benchmarks.harness.cortex_m4 import COMPILER, EMULATOR
from tests.support.int8 import Int8Export, create_backbone, needs_board

DOCS_DIRECTORY = Path(__file__).parents[5] / "docs"


@needs_board
def test_the_manuals_firmware_names_the_class_of_each_image(tmp_path):
    export = Int8Export(create_backbone("resnet_tiny", (8, 8), 0.05), (8, 8))
    for name, content in export.files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "docs").symlink_to(DOCS_DIRECTORY)
    (command,) = re.findall(f"{COMPILER} .*", (DOCS_DIRECTORY / "device.md").read_text())
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    options = "-M netduinoplus2 -display none -serial null -serial stdio -kernel firmware.elf"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    emulator_command = ["timeout", "60", EMULATOR, *options.split()]
    with subprocess.Popen(emulator_command, cwd=tmp_path, **pipes) as board:
        try:
            assert board.stdout.readline() == b"ready\n"
            board.stdin.write(export.images.tobytes())
            names = [int(board.stdout.readline()) for _ in export.images]
        finally:
            board.terminate()
    assert names == export.logits.argmax(1).tolist()
    assert len(set(names)) > 1
