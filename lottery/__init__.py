"""Lottery-ticket transfer in plain PyTorch.

The public names are in `__init__.pyi`. Each is imported on first use, because importing torch
takes seconds.
"""

import os

import lazy_loader

# ONNX Runtime sends telemetry unless this variable is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
