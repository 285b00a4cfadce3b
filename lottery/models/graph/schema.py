"""The JSON form of a network's forward pass in eval mode, at one image size and any batch size.

Each string in it is a key of a fixed table, or names a tensor or a layer of the same file.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

MAX_NODES = 50_000

type Pair = tuple[NonNegativeInt, NonNegativeInt]


class _GraphRecord(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_inf_nan="constants",
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class Value(_GraphRecord):
    """An argument that is computed: 0 is the images, and n is the result of the nth node."""

    value: NonNegativeInt


class StateTensor(_GraphRecord):
    """An argument that is a tensor of the ticket, or one of `Graph.constants`."""

    tensor: str


class Enumeration(_GraphRecord):
    """An argument that is a dtype, a layout or a memory format: a key of `ENUMERATIONS`."""

    torch: str


type Argument = bool | int | float | str | Value | StateTensor | Enumeration | list[Argument] | None


class OperatorCall(_GraphRecord):
    operator: str
    """An ATen operator and its overload, such as "add.Tensor", or a key of `PYTHON_OPERATORS`."""
    args: list[Argument]
    kwargs: dict[str, Argument] = {}


class LayerCall(_GraphRecord):
    layer: str
    """A key of `Graph.layers`."""
    input: Value


class Layer(_GraphRecord):
    """A layer whose weight and optional bias are in the ticket, under the layer's name."""

    kind: Literal["conv2d", "linear"]
    stride: Pair = (1, 1)
    padding: Pair | Literal["same", "valid"] = (0, 0)
    dilation: Pair = (1, 1)
    groups: PositiveInt = 1


class Constant(_GraphRecord):
    """A tensor that the forward pass reads, and that is not in the state dict."""

    dtype: str
    shape: list[NonNegativeInt]
    content: bytes


class Graph(_GraphRecord):
    size: tuple[PositiveInt, PositiveInt]
    layers: dict[str, Layer]
    heads: Annotated[list[str], Field(min_length=1)]
    buffers: list[str]
    """The keys of the state dict that are not parameters."""
    constants: dict[str, Constant]
    nodes: Annotated[list[OperatorCall | LayerCall], Field(max_length=MAX_NODES)]
    output: Value
