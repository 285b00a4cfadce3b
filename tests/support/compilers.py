"""Building exported C into a program, and running it on images."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from lottery.export.c.kernel_calls import generate_float_source
from lottery.models.tracing import trace_model
from lottery.tickets import read_card

STORED_TICKET = Path(__file__).parents[1] / "stored/1/ticket.safetensors"
WARNING_FLAGS = ["-Wall", "-Wextra", "-Wshadow", "-Wvla", "-pedantic", "-Werror"]
SANITIZER_COMMAND = ["gcc", "-O1", "-march=native", "-fsanitize=address,undefined"]
EMULATORS = {"aarch64-linux-gnu-gcc": "qemu-aarch64", "arm-linux-gnueabihf-gcc": "qemu-arm"}

# The scratch memory has the exact size, is filled with NaN, and is misaligned anew for each image.
DEFAULT_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(void) {
    static float image[3 * MODEL_HEIGHT * MODEL_WIDTH], logits[MODEL_CLASSES];
    for (int shift = 0; fread(image, sizeof image, 1, stdin); shift = (shift + 17) % 64) {
        char *block = malloc(shift + MODEL_SCRATCH_BYTES);
        memset(block + shift, 255, MODEL_SCRATCH_BYTES);
        model_predict(image, logits, block + shift);
        fwrite(logits, sizeof logits, 1, stdout);
        free(block);
    }
    return 0;
}
"""
RGB_MAIN = DEFAULT_MAIN.replace("model_predict", "model_predict_rgb").replace(
    "float image[3 * MODEL_HEIGHT * MODEL_WIDTH],",
    "unsigned char image[3 * MODEL_HEIGHT * MODEL_WIDTH];\n    static float",
)


def generate_c_source(model, size, name="model.c", classes=None):
    example = torch.zeros(1, 3, *size)
    classes = classes or [str(index) for index in range(model(example).shape[1])]
    card = read_card(STORED_TICKET).model_copy(update={"size": size, "classes": classes})
    return generate_float_source(trace_model(model, example), card, Path(name))


def require_compiler(command):
    """Skip the test if `command` cannot run here. Return its emulator as a command prefix."""
    emulator = [EMULATORS[command[0]]] if command[0] in EMULATORS else []
    if not all(map(shutil.which, [command[0], *emulator])):
        pytest.skip(f"needs {' and '.join([command[0], *emulator])}")
    if any(argument.startswith("-mavx") for argument in command) and platform.machine() != "x86_64":
        pytest.skip("needs x86")
    return emulator


def build_program(directory, command, main=DEFAULT_MAIN, files=None):
    """Compile `main` with every C file in `directory`, and return the command that runs it."""
    emulator = require_compiler(command)
    for name, content in (files or {}).items():
        (directory / name).write_bytes(content)
    (directory / "main.c").write_text(main, "utf-8")
    options = [*WARNING_FLAGS, "-fno-sanitize-recover=all", *["-static"] * len(emulator)]
    run_program([*command, *options, *directory.glob("*.c"), "-lm", "-o", directory / "program"])
    return [*emulator, directory / "program"]


def run_program(arguments, content=b""):
    process = subprocess.run(arguments, input=content, capture_output=True, timeout=200)
    assert (process.returncode, process.stderr) == (0, b""), process.stderr.decode()
    return process.stdout


def assert_same_logits(model, size, directory, command=SANITIZER_COMMAND, source=None):
    source = source or generate_c_source(model, size)
    program = build_program(directory, command, files=source.files)
    images = torch.rand(5, 3, *size, generator=torch.Generator().manual_seed(0))
    expected = model(images).detach().numpy()
    actual = np.frombuffer(run_program(program, images.numpy().tobytes()), np.float32)
    assert np.ptp(expected, axis=0).max() > 0.003, "the images do not reach the logits"
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-5, atol=5e-5)
