"""Running a C export on an emulated Cortex-M4, which counts instructions, RAM and flash."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

COMPILER, EMULATOR = "arm-none-eabi-gcc", "qemu-system-arm"
DEFAULT_FLAGS = ("-O3", "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16")
_LINKER_FLAGS = ("--specs=nano.specs", "-nostartfiles", "-Wl,--gc-sections")
_MEMORY_MAP = """
ENTRY(start_board)
SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text* .rodata* .images) }
    .bss 0x20000000 : { *(.data* .bss*) }
}
"""


@dataclass(frozen=True)
class BoardResult:
    logits: NDArray[np.float32]
    instructions: int
    """The most that one call of `model_predict_rgb` took."""
    ram_bytes: int
    """One image, the logits, the scratch memory and the deepest stack."""
    flash_bytes: int
    """The code and constants that `model_predict_rgb` reaches, with the C library's."""


def read_constant(directory: Path, name: str) -> int:
    """Return the value of the macro MODEL_`name` in the header in `directory`."""
    return int(re.findall(rf"define MODEL_{name} (\d+)", (directory / "model.h").read_text())[0])


def run_on_board(
    directory: Path, images: NDArray[np.uint8], flags: Sequence[str] = DEFAULT_FLAGS
) -> BoardResult:
    """Build `model.c` in `directory`, and run it on `images`, count × height × width × 3."""

    def run_command(*command: str | Path, stderr: int | None = None) -> str:
        return subprocess.check_output(
            command, cwd=directory, stdin=subprocess.DEVNULL, stderr=stderr, text=True, timeout=300
        )

    (directory / "images.bin").write_bytes(images.tobytes())
    (directory / "board.ld").write_text(_MEMORY_MAP)
    run_command(COMPILER, *flags, "-ffunction-sections", "-fdata-sections", "-c", "model.c")
    link = (COMPILER, *flags, *_LINKER_FLAGS, "model.o")
    run_command(*link, "-Wl,--entry=model_predict_rgb", "-lm", "-o", "model.elf")
    text_bytes, data_bytes = run_command("arm-none-eabi-size", "model.elf").split()[6:8]
    firmware_path = Path(__file__).with_suffix(".c")
    run_command(*link, "-I.", firmware_path, "-lm", "-Tboard.ld", "-o", "board.elf")
    options = "-M mps2-an386 -display none -serial stdio -nic none -no-reboot -icount shift=0"
    # qemu warns that the board's Ethernet port is not connected.
    output = run_command(EMULATOR, *options.split(), "-kernel", "board.elf", stderr=subprocess.PIPE)
    words = np.frombuffer(bytes.fromhex(output), ">u4").astype(np.uint32).reshape(len(images), -1)
    logits = words[:, 2:].view(np.float32)
    ram_bytes = images[0].nbytes + logits[0].nbytes + int(words[:, 1].max())
    ram_bytes += read_constant(directory, "SCRATCH_BYTES")
    return BoardResult(logits, int(words[:, 0].max()), ram_bytes, int(text_bytes) + int(data_bytes))
