"""The ticket: a trained subnetwork with its card, and its safetensors file."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from PIL import Image
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor, nn

from lottery.data.ticket_data.preprocessing import Preprocessor
from lottery.errors import InputError
from lottery.models.aliases import find_aliases
from lottery.models.architecture import Architecture
from lottery.models.graph.network import GraphNetwork, validate_graph, validate_shapes
from lottery.models.graph.schema import Graph
from lottery.models.meta_device import use_meta_device
from lottery.models.names import is_user_network
from lottery.models.temperature import apply_temperature
from lottery.models.weights import Weights, get_unpacked_shapes
from lottery.storage.outputs import write_outputs
from lottery.tickets.card import METADATA_KEY, Card, read_ticket_file
from lottery.tickets.serialization import read_metadata, serialize_tensors
from lottery.tickets.signatures import SAFETENSORS_SIGNATURE

GRAPH_KEY = "lottery_graph"


class Transform(Preprocessor):
    """Converts a PIL image to a 3 × height × width tensor, with training's preprocessing."""

    def __call__(self, image: Image.Image) -> Tensor:
        return torch.tensor(self.convert_image(image)).permute(2, 0, 1).contiguous() / 255


@dataclass(frozen=True)
class Ticket:
    card: Card
    weights: Weights
    module: nn.Module | None = None
    """For a network of the user's, an instance of its class or a `GraphNetwork`."""
    graph: Graph | None = field(default=None, repr=False)
    """What the file stores of such a network, as it holds no code."""

    @property
    def architecture(self) -> Architecture:
        return _create_architecture(self.card, self.module)

    def model(self) -> nn.Module:
        """Build the calibrated network in eval mode, with `classes` and `transform` attributes."""
        model: Any = self.architecture.build_model(len(self.card.classes))
        model.load_state_dict(self.weights.tensors)
        if self.card.temperature:
            apply_temperature(model, self.card.temperature, is_custom=self.module is not None)
        model.classes, model.transform = list(self.card.classes), Transform.from_card(self.card)
        module: nn.Module = model.eval()
        return module

    def to_bytes(self) -> bytes:
        metadata = {METADATA_KEY: self.card.model_dump_json()}
        if self.graph:
            metadata[GRAPH_KEY] = self.graph.model_dump_json(exclude_defaults=True)
        return serialize_tensors(self.weights.packed, metadata)

    def save(self, path: str | Path) -> None:
        """Write the ticket. An existing file is replaced only if it is a ticket or an export."""
        write_outputs({Path(path): self.to_bytes()}, "path", SAFETENSORS_SIGNATURE)

    @classmethod
    def read(cls, path: str | Path, module: nn.Module | None = None) -> Self:
        card, content = read_ticket_file(path)
        is_custom, graph_text = is_user_network(card.network), read_metadata(content).get(GRAPH_KEY)
        if module is not None and not is_custom:
            raise InputError(f"{path} holds a {card.network}, and needs no module.")
        if is_custom and module is None and not graph_text:
            raise InputError(
                f"{path} holds a custom module without its graph. In Python, pass an instance of "
                "its class to lottery.load(path, module). For the commands, export it to .onnx "
                "there."
            )
        try:
            # The file is not memory-mapped, as it may be replaced while the tensors are in use.
            packed = safetensors.torch.load(content)
            shapes = get_unpacked_shapes(packed)
            graph = _parse_graph(graph_text) if is_custom and graph_text else None
            if module is not None:
                for alias in find_aliases(module):  # A ticket of format 1 has these keys too.
                    shapes.pop(alias, None)
            elif graph:
                module = _create_graph_network(graph, card, packed)
            with use_meta_device():
                expected = (
                    _create_architecture(card, module).build_model(len(card.classes)).state_dict()
                )
            if shapes != {key: value.shape for key, value in expected.items()}:
                raise ValueError(f"its tensors are not those of {card.network}")
            if not all(value.isfinite().all() for value in packed.values()):
                raise ValueError("a weight is not finite")
            return cls(card, Weights.unpack(packed), module, graph)
        except (
            KeyError,
            RuntimeError,
            TypeError,
            ValueError,
            SafetensorError,
            zlib.error,
        ) as error:
            raise InputError(f"{path} is not a usable ticket: {error}") from error


def load(path: str | Path, module: nn.Module | None = None) -> nn.Module:
    """Load the network in a ticket file. It maps batches of `model.transform(image)` to logits."""
    return Ticket.read(path, module).model()


def _parse_graph(text: str) -> Graph:
    try:
        return Graph.model_validate_json(text)
    except ValidationError as error:
        location = ".".join(map(str, error.errors()[0]["loc"][:2]))
        raise ValueError(f"its graph is malformed at {location!r}") from error


def _create_graph_network(graph: Graph, card: Card, packed: dict[str, Tensor]) -> GraphNetwork:
    if graph.size != card.size:
        raise ValueError(f"its graph has the size {graph.size}, and its card {card.size}")
    validate_shapes(get_unpacked_shapes(packed).values())
    tensors = Weights.unpack(packed).tensors
    validate_graph(graph, tensors, len(card.classes))
    return GraphNetwork(graph, tensors)


def _create_architecture(card: Card, module: nn.Module | None) -> Architecture:
    return Architecture(
        card.network,
        card.stem,
        card.mean,
        card.std,
        module=module,
        depth_ratio=card.depth_ratio,
        channels=tuple(card.channels.items()),
    ).with_input_size(card.size)
