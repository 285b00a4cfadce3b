"""Capturing a module's forward pass as a `Graph`, through `torch.export`."""

from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn

from lottery.data.pixels import Size
from lottery.models.graph.network import GraphNetwork, validate_graph
from lottery.models.graph.operators import ENUMERATIONS, PYTHON_OPERATORS, get_operator
from lottery.models.graph.schema import (
    Argument,
    Constant,
    Enumeration,
    Graph,
    Layer,
    LayerCall,
    OperatorCall,
    StateTensor,
    Value,
)
from lottery.models.layers import get_head_layers, get_weighted_layers

_ENUMERATION_NAMES = {value: name for name, value in ENUMERATIONS.items()}


@torch.no_grad()
def capture_graph(model: nn.Module, size: Size) -> Graph:
    """Return the graph of `model` in eval mode. Raise unless both give equal logits."""
    images = torch.rand(3, 3, *size, generator=torch.Generator().manual_seed(0))
    program = export_program(model.eval(), images[:2].clone())
    # The round trip verifies the graph as a ticket will hold it.
    graph = Graph.model_validate_json(_GraphEncoder(model, program).encode(size).model_dump_json())
    network = GraphNetwork(graph, model.state_dict())
    for batch in (images, images[:1]):
        expected, actual = model(batch.clone()), network(batch.clone())
        if expected.shape != actual.shape or not actual.allclose(expected, 1e-3, 1e-4):
            raise ValueError(f"its graph gives other logits for a batch of {len(batch)}")
    validate_graph(graph, model.state_dict(), expected.shape[-1])
    return graph


def export_program(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    """Export `model` for any batch size. A batch of one image would become a constant size."""
    shapes, builtin_len = ({0: torch.export.Dim.DYNAMIC},), len

    def get_symbolic_length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else builtin_len(value)

    try:
        return torch.export.export(model, (images,), dynamic_shapes=shapes)
    except torch._dynamo.exc.UserError:
        # `len(x)` makes the batch size a constant. By now, nothing is left to import the patch.
        with patch("builtins.len", get_symbolic_length):
            return torch.export.export(model, (images,), dynamic_shapes=shapes)


class _GraphEncoder:
    def __init__(self, model: nn.Module, program: torch.export.ExportedProgram) -> None:
        self._model, self._program, self._state = model, program, model.state_dict(keep_vars=True)
        self._arguments: dict[fx.Node, Argument] = {}
        self._nodes: list[OperatorCall | LayerCall] = []
        self._constants: dict[str, Constant] = {}
        self._layers = {
            key.removesuffix(".weight"): _describe_layer(module)
            for key, module in get_weighted_layers(model).items()
        }
        self._called_layers: set[str] = set()

    def encode(self, size: Size) -> Graph:
        program, parameters = self._program, dict(self._model.named_parameters())
        keys = {id(tensor): key for key, tensor in self._state.items()}
        tensors = dict[str, Tensor](self._model.named_parameters(remove_duplicate=False))
        tensors |= dict(self._model.named_buffers(remove_duplicate=False))
        inputs: list[Argument] = []
        for spec in program.graph_signature.input_specs:
            if spec.target is None:
                inputs.append(Value(value=0))
                continue
            tensor: Any = tensors.get(spec.target, program.constants.get(spec.target))
            inputs.append(StateTensor(tensor=keys.get(id(tensor)) or self._add_constant(tensor)))
        (output,) = self._encode_nodes(program.graph_module, inputs)
        return Graph(
            size=size,
            layers=self._layers,
            heads=list(get_head_layers(self._model)),
            buffers=[key for key in self._state if key not in parameters],
            constants=self._constants,
            nodes=self._nodes,
            output=output,
        )

    def _encode_nodes(self, module: fx.GraphModule, inputs: list[Argument]) -> Any:
        """Append the calls of `module` to the nodes, and return its outputs."""
        self._arguments |= zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        for node in module.graph.nodes:
            if node.op != "call_function" or _is_assertion(node):
                continue
            if node.target.__name__ == "wrap_with_set_grad_enabled":  # A `no_grad` block.
                _, body, *operands = node.args
                body_module = getattr(module, body.target)
                self._arguments[node] = self._encode_nodes(body_module, self._encode(operands))
            else:
                self._nodes.append(self._encode_layer_call(node) or self._encode_call(node))
                self._arguments[node] = Value(value=len(self._nodes))
        return self._encode(module.graph.output_node().args[0])

    def _encode_call(self, node: fx.Node) -> OperatorCall:
        target: Any = node.target
        is_known = getattr(target, "namespace", "") == "aten" or target.__name__ in PYTHON_OPERATORS
        get_operator(target.__name__ if is_known else str(target))
        kwargs = {name: self._encode(value) for name, value in node.kwargs.items()}
        # `reshape` accepts any memory format, and equals `view` wherever that does.
        name = "reshape.default" if target.__name__ == "view.default" else target.__name__
        return OperatorCall(operator=name, args=self._encode(node.args), kwargs=kwargs)

    def _encode_layer_call(self, node: fx.Node) -> LayerCall | None:
        """Return a call of the layer whose weight and bias `node` applies, if there is one."""
        target: Any = node.target
        if (kind := target.__name__.partition(".")[0]) not in ("conv2d", "linear"):
            return None
        names = (parameter.name for parameter in target._schema.arguments)
        options = dict(zip(names, self._encode(node.args), strict=False))
        source, weight, bias = (options.pop(key, None) for key in ("input", "weight", "bias"))
        name = weight.tensor.removesuffix(".weight") if isinstance(weight, StateTensor) else None
        own_bias = StateTensor(tensor=f"{name}.bias") if f"{name}.bias" in self._state else None
        if name not in self._layers or bias != own_bias or not isinstance(source, Value):
            return None
        # The call's options count, as a module may pad by itself before it convolves.
        options |= {k: v * 2 for k, v in options.items() if isinstance(v, list) and len(v) == 1}
        layer = Layer(kind=kind, **options)
        if name in self._called_layers and layer != self._layers[name]:
            return None
        self._layers[name] = layer
        self._called_layers.add(name)
        return LayerCall(layer=name, input=source)

    def _encode(self, argument: Any) -> Any:
        match argument:
            case fx.Node():
                return self._arguments[argument]
            case list() | tuple():
                return list(map(self._encode, argument))
            case torch.device():
                return None
            case torch.dtype() | torch.layout() | torch.memory_format():
                return Enumeration(torch=_get_enumeration_name(argument))
        return argument

    def _add_constant(self, tensor: Tensor) -> str:
        key = f"_constants.{len(self._constants)}"
        self._constants[key] = Constant(
            dtype=_get_enumeration_name(tensor.dtype),
            shape=list(tensor.shape),
            content=tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes(),
        )
        return key


def _get_enumeration_name(value: object) -> str:
    if value not in _ENUMERATION_NAMES:
        raise ValueError(f"it uses {value}, which a ticket may not hold")
    return _ENUMERATION_NAMES[value]


def _describe_layer(module: nn.Conv2d | nn.Linear) -> Layer:
    if isinstance(module, nn.Linear):
        return Layer(kind="linear")
    return Layer(kind="conv2d", groups=module.groups)


def _is_assertion(node: fx.Node) -> bool:
    """Return whether `node` is a check that the exporter inserted, or only feeds one."""
    value = node.meta.get("val")
    is_scalar = isinstance(value, int | torch.SymInt | torch.SymBool)
    return (is_scalar and all(map(_is_assertion, node.users))) or str(node.target).startswith(
        ("aten._assert_", "aten.sym_constrain_range")
    )
