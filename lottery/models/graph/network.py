"""The module that runs a stored graph."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lottery.models.graph.operators import ENUMERATIONS, get_operator
from lottery.models.graph.schema import (
    Argument,
    Enumeration,
    Graph,
    Layer,
    LayerCall,
    OperatorCall,
    StateTensor,
    Value,
)

MAX_ELEMENTS = 2**29
"""The limit on a network's weights, and on the tensors that exist at once for one image."""


class GraphNetwork(nn.Module):
    """Computes what the captured module does in eval mode, and has the same state dict.

    Its `Conv2d` and `Linear` layers are submodules, so that hooks see them as in the original.
    """

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` is the state dict, which is not copied."""
        super().__init__()
        self._graph = graph
        for name, layer in graph.layers.items():
            parent, child_name = self._create_parent(name)
            parent.add_module(child_name, _create_layer(layer, tensors[f"{name}.weight"]))
        buffer_keys = set(graph.buffers)
        for key, tensor in tensors.items():
            parent, name = self._create_parent(key)
            if key in buffer_keys:
                parent.register_buffer(name, tensor)
            else:
                parent.register_parameter(name, nn.Parameter(tensor, tensor.is_floating_point()))
        for key, constant in graph.constants.items():
            parent, name = self._create_parent(key)
            content = torch.frombuffer(bytearray(constant.content), dtype=torch.uint8)
            tensor = content.view(ENUMERATIONS[constant.dtype]).view(constant.shape)
            parent.register_buffer(name, tensor, persistent=False)
        self._last_uses = _find_last_uses(graph)

    def get_classifier(self) -> tuple[nn.Module, ...]:
        return tuple(map(self.get_submodule, self._graph.heads))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self._graph.size:
            raise ValueError(
                f"The network takes images of the size {self._graph.size}, and the input has the "
                f"shape {tuple(images.shape)}. Use model.transform."
            )
        values: dict[int, Any] = {0: images}
        for _ in self.run_nodes(values):
            pass
        logits: Tensor = values[self._graph.output.value]
        return logits

    def run_nodes(self, values: dict[int, Any]) -> Iterator[None]:
        """Add each node's result to `values`, and yield. Remove it after its last use."""
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        device = values[0].device

        def resolve(argument: Argument) -> Any:
            match argument:
                case Value():
                    return values[argument.value]
                case StateTensor():
                    return tensors[argument.tensor]
                case Enumeration():
                    return ENUMERATIONS[argument.torch]
                case list():
                    return list(map(resolve, argument))
            return argument

        for index, node in enumerate(self._graph.nodes, start=1):
            if isinstance(node, LayerCall):
                values[index] = self.get_submodule(node.layer)(resolve(node.input))
            else:
                kwargs = {name: resolve(argument) for name, argument in node.kwargs.items()}
                values[index] = _call_operator(node.operator, resolve(node.args), kwargs, device)
            yield
            for unused_index in self._last_uses[index]:
                del values[unused_index]

    def _create_parent(self, key: str) -> tuple[nn.Module, str]:
        """Return the module that holds `key`, creating any that is missing, and the key's end."""
        *path, last_name = key.split(".")
        parent: nn.Module = self
        for name in path:
            if name not in dict(parent.named_children()):
                parent.add_module(name, nn.Module())
            parent = parent.get_submodule(name)
        return parent, last_name


def validate_shapes(shapes: Iterable[torch.Size]) -> None:
    """Raise `ValueError` if a state dict of `shapes` is too large to unpack."""
    if sum(abs(math.prod(shape)) for shape in shapes) > MAX_ELEMENTS:
        raise ValueError(f"it has more than {MAX_ELEMENTS:,} weights")


def validate_graph(graph: Graph, tensors: Mapping[str, Tensor], class_count: int) -> None:
    """Run `graph` on the meta device. Raise `ValueError` unless it safely gives logits."""
    for node in graph.nodes:
        if isinstance(node, OperatorCall):
            get_operator(node.operator)
    called_layers = {node.layer for node in graph.nodes if isinstance(node, LayerCall)}
    if unknown_layers := (called_layers | set(graph.heads)) - graph.layers.keys():
        raise ValueError(f"its graph has no layer {min(unknown_layers)!r}")
    values: dict[int, Any] = {0: torch.zeros(1, 3, *graph.size, device="meta")}
    try:
        for _ in GraphNetwork(graph, tensors).to("meta").run_nodes(values):
            if _count_elements(list(values.values())) > MAX_ELEMENTS:
                raise ValueError(f"it computes more than {MAX_ELEMENTS:,} values at once")
        shape = values[graph.output.value].shape
    except Exception as error:  # Each operator rejects its arguments with a type of its own.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"its graph cannot be run ({type(error).__name__}: {cause})") from error
    if shape != (1, class_count):
        raise ValueError(f"its graph gives the shape {list(shape)}, not [1, {class_count}]")


def _count_elements(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_count_elements, value))
    return value.numel() if isinstance(value, Tensor) else 0


def _call_operator(name: str, args: list[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    """Call an operator. Any tensor that it creates is on `device`, whatever the graph says."""
    function = get_operator(name)
    parameters = function._schema.arguments if hasattr(function, "_schema") else ()
    for index, parameter in enumerate(parameters):
        if parameter.name == "device" and index < len(args):
            args[index] = device
        elif parameter.name == "device":
            kwargs["device"] = device
    return function(*args, **kwargs)


def _create_layer(layer: Layer, weight: Tensor) -> nn.Module:
    """Return a layer that has no storage and no bias yet."""
    output_count, input_count, *kernel_size = weight.shape
    if layer.kind == "linear":
        return nn.Linear(input_count, output_count, bias=False, device="meta")
    height, width = kernel_size
    options = layer.model_dump(exclude={"kind"})
    return nn.Conv2d(
        input_count * layer.groups,
        output_count,
        (height, width),
        bias=False,
        device="meta",
        **options,
    )


def _find_last_uses(graph: Graph) -> defaultdict[int, list[int]]:
    """Return, by the index of a node, the values that no later node reads."""
    last_readers = {}
    for index, node in enumerate(graph.nodes, start=1):
        arguments: list[Argument] = (
            [node.input] if isinstance(node, LayerCall) else [*node.args, *node.kwargs.values()]
        )
        last_readers[index] = index
        for argument in arguments:
            if isinstance(argument, list):
                arguments += argument
            elif isinstance(argument, Value):
                last_readers[argument.value] = index
    last_readers.pop(graph.output.value, None)
    last_uses = defaultdict(list)
    for value_index, index in last_readers.items():
        last_uses[index].append(value_index)
    return last_uses
