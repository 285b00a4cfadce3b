"""The argument and the result of every format's builder function."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from lottery.data.dataset import Dataset
from lottery.export.request import Request
from lottery.export.verification import LogitVerifier
from lottery.inference.forward import Forward
from lottery.int8.footprint import Footprint
from lottery.tickets.ticket import Ticket


@dataclass(frozen=True, kw_only=True)
class BuildInputs:
    ticket: Ticket
    request: Request
    data: Dataset | None
    """The data that trained the ticket, if it is available."""
    verifier: LogitVerifier
    """The comparison with PyTorch, for a float model that the builder goes on to quantize."""
    temporary_directory: Path
    """An empty directory that is deleted when the builder returns."""

    @cached_property
    def model(self) -> nn.Module:
        return self.ticket.model()


@dataclass(frozen=True)
class Runtime:
    """A forward function whose latency on one core can be measured."""

    forward: Forward
    name: str


@dataclass(frozen=True, kw_only=True)
class BuiltExport:
    files: dict[str, bytes]
    """The content of each file, by suffix."""
    size_bytes: int
    """The size on the target device: that of the file, or of the compiled C."""
    forward: Forward
    """The forward function of `files`, loaded as their users will load them."""
    runtime: Runtime
    dense_runtime: Runtime
    """The same network in a runtime that does not skip zeros, as the dense baseline."""
    keeps_distribution_test: bool = False
    """Whether the files carry the ticket's out-of-distribution test, if it has one."""
    omits_logit_offset: bool = False
    """Whether `forward` omits the network's final `log_softmax`, which changes no probability."""
    scratch_bytes: int | None = None
    footprint: Footprint | None = None
    accuracy_loss: float | None = None
    """The validation accuracy that quantization lost, from 0 to 1."""
