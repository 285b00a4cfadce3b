"""Recording of the ATen operations of one forward pass, as an FX graph.

The graph has the operations that `torch.export` would give for the same input shape. Recording
takes milliseconds, whereas `torch.export` imports TorchDynamo and runs on fake tensors for seconds.
"""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lottery.errors import InputError

_VALUE_READERS = ("_local_scalar_dense", "allclose", "equal", "is_nonzero", "item")
"""The operations that convert the content of a tensor to a Python value."""


def trace_model(model: nn.Module, example: Tensor) -> fx.Graph:
    """Run `model` on `example`, and return the operations that depend on `example`.

    The graph has one placeholder, a `get_attr` node for each constant tensor that an operation
    reads, and a `call_function` node for each operation. `node.meta["val"]` is the tensor of a
    constant, and a tensor on the meta device otherwise. `node.meta["module"]` is the name of the
    innermost module that called an operation. All shapes are those of `example`.
    """
    recorder = _GraphRecorder()
    with ExitStack() as hooks, torch.inference_mode():
        for name, module in model.named_modules():
            enter = partial(recorder.enter_module, name)
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(recorder.exit_module))
        example = example.clone()
        recorder.record_result(recorder.graph.placeholder("image"), example)
        # In inference mode, the recorder receives `conv2d` or `linear` before their decomposition.
        with recorder:
            outputs = model(example)
    recorder.graph.output(recorder.get_nodes(outputs))
    return recorder.graph


def get_operation_name(node: fx.Node) -> str:
    """Return the name of a node's operation without its overload, such as "relu" for `relu_`."""
    operation: Any = node.target
    return str(operation.__name__).partition(".")[0].removesuffix("_")


def get_arguments(node: fx.Node) -> list[Any]:
    """Return the arguments of an ATen operation in the order of its schema, including defaults."""
    operation: Any = node.target
    omitted = operation._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in omitted)]


class _GraphRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self._nodes: dict[Tensor, fx.Node] = {}
        """The node of each tensor that depends on the input. Tensors hash by identity."""
        self._module_names = [""]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default wraps `__torch_dispatch__`, which imports TorchDynamo.

    def enter_module(self, name: str, *_: object) -> None:
        self._module_names.append(name)

    def exit_module(self, *_: object) -> None:
        self._module_names.pop()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, operands = kwargs or {}, list[Any]()
        result = func(*args, **kwargs)
        fx.node.map_aggregate((args, kwargs), operands.append)
        if not any(isinstance(operand, Tensor) and operand in self._nodes for operand in operands):
            return result
        if (name := func.__name__.partition(".")[0]) in _VALUE_READERS:
            raise InputError(f'its operations may depend on the image, as it calls "{name}"')
        if isinstance(result, Tensor | list | tuple):  # Any other result describes a shape.
            node = self.graph.call_function(func, self.get_nodes(args), self.get_nodes(kwargs))
            self.record_result(node, result)
        return result

    def get_nodes(self, values: Any) -> Any:
        """Replace each tensor in the nested `values` by its node."""
        return fx.node.map_aggregate(values, self._get_node)

    def record_result(self, node: fx.Node, result: Any) -> None:
        node.meta["module"] = self._module_names[-1]
        if isinstance(result, Tensor):
            node.meta["val"] = torch.empty(result.shape, dtype=result.dtype, device="meta")
            self._nodes[result] = node
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self.record_result(self.graph.call_function(operator.getitem, (node, index)), item)

    def _get_node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value in self._nodes:
            return self._nodes[value]
        node = self.graph.create_node("get_attr", "constant")
        node.meta["val"] = value
        return node
