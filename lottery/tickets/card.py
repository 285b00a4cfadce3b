"""The card: the metadata of a ticket file, which is read without torch."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open

from lottery.data.history import TrainingHistory
from lottery.data.pixels import MAX_IMAGE_SIDE, FloatRange
from lottery.errors import InputError
from lottery.metrics.distribution import DistributionTest
from lottery.storage.checksums import require_checksum_key, verify_checksum
from lottery.storage.remote import fetch_file

TICKET_FORMAT = 2
METADATA_KEY = "lottery_ticket"

ImageSide = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]
StandardDeviation = Annotated[float, Field(gt=0)]


class Figures(BaseModel):
    """The scores and costs measured on a ticket's saved tensors. Accuracies are from 0 to 1."""

    model_config = ConfigDict(frozen=True)

    val_accuracy: float
    val_balanced_accuracy: float
    val_accuracy_error: float
    """The standard error of `val_accuracy`."""
    val_balanced_accuracy_error: float
    val_least_recall: float
    """The minimum validation recall over the classes."""
    test_accuracy: float
    test_balanced_accuracy: float
    test_interval: tuple[float, float]
    """Wilson's 95% interval around `test_accuracy`."""
    source_accuracy: float | None
    """The accuracy on the source data's test split, before the transfer."""
    nonzero: int
    trainable: int
    parameters: int
    macs: int

    # Tickets and runs of format 1 may lack the following fields.
    test_balanced_interval: tuple[float, float] | None = None
    """The 95% interval around `test_balanced_accuracy`."""
    val_images: int | None = None
    test_images: int | None = None
    test_min_class_images: int | None = None
    """The number of test images in the class that has the fewest."""
    val_at_chance: bool | None = None
    """`Score.is_at_chance` on the validation split."""
    val_misses_class: bool | None = None
    """`Score.misses_class` on the validation split."""
    ram_bytes: int | None = None
    """With `flash_bytes`, an upper bound for the int8 C export. None if there is no such export."""
    flash_bytes: int | None = None
    is_int8: bool = False
    """Whether the scores are those of the int8 network, as under a limit on RAM or flash."""

    def get_test_score(self, metric: str) -> tuple[float, tuple[float, float] | None]:
        """Return "accuracy" or "balanced_accuracy" on the test split, and its 95% interval."""
        if metric == "accuracy":
            return self.test_accuracy, self.test_interval
        return self.test_balanced_accuracy, self.test_balanced_interval


class Card(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: int = TICKET_FORMAT
    ticket: str
    """The ticket's ID. It derives from the training stage, so it is the same in every run."""
    network: str
    stem: str
    depth_ratio: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of the network's blocks that the ticket has."""
    channels: dict[str, Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=2)]] = {}
    """The numbers of outputs and inputs of each layer from which channels were removed."""
    weights_tag: str | None = None
    """The name in timm of the pretrained weights that the ticket derives from."""
    weights_license: str | None = None
    classes: Annotated[list[str], Field(min_length=2)]
    size: tuple[ImageSide, ImageSide]
    """The height and width of the input image."""
    resize: Literal["stretch, bilinear, antialiased"] = "stretch, bilinear, antialiased"
    mean: tuple[float, float, float]
    std: tuple[StandardDeviation, StandardDeviation, StandardDeviation]
    float_range: FloatRange | None = None
    """The values of a floating-point image that become black and white."""
    data: str
    """The `Dataset.identity` of the target data."""
    history: TrainingHistory = Field(TrainingHistory(), repr=False)
    """All the images that have trained these weights, from format 2."""
    trained_on: list[str] = []
    """The hashes of a sample of training images, in format 1."""
    is_test_cut: bool
    """Whether the test split was generated from the training images instead of given."""
    seed: int
    round: int
    control: str | None = None
    params: dict[str, bool | int | float | str]
    """The chain's settings, with the fraction of weights actually kept as `keep_ratio`."""
    recipe: dict[str, bool | int | float | str]
    figures: Figures
    float_figures: Figures | None = None
    """The figures of the float network, if `figures` has the scores of the int8 network."""
    temperature: Annotated[float, Field(gt=0)] | None = None
    """The divisor of the logits that calibrates them. The ticket's weights do not include it."""
    distribution_test: DistributionTest | None = None

    def with_float_figures(self) -> Self:
        """Return the card whose `figures` are those of the float network."""
        figures = self.float_figures or self.figures
        return self.model_copy(update={"figures": figures, "float_figures": None})

    @property
    def usage_metadata(self) -> dict[str, str]:
        """The metadata entries that a program needs to use an export without parsing the card."""
        origin = self.model_dump(include={"weights_tag", "weights_license"}, exclude_none=True)
        return {
            "classes": json.dumps(self.classes),
            "size": json.dumps(self.size),
            "resize": self.resize,
            **origin,
        }


def is_ticket(path: str | Path) -> bool:
    return METADATA_KEY in _read_safetensors(path)[0]


def read_card(path: str | Path) -> Card:
    """Return the card of the ticket file `path`, after verifying the file's checksum."""
    return read_ticket_file(path)[0]


def read_ticket_file(path: str | Path) -> tuple[Card, bytes]:
    """Return the card and the content of the ticket file `path`, after verifying its checksum."""
    try:
        metadata, content = _read_safetensors(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    except SafetensorError as error:
        raise InputError(
            f"{path} is truncated, damaged or not a ticket: it has no readable header or checksum "
            f"({error}). Copy or export it again."
        ) from error
    return parse_card(metadata, path), content


def parse_card(metadata: Mapping[str, str], path: str | Path) -> Card:
    try:
        fields = json.loads(metadata[METADATA_KEY])
        if fields["format"] > TICKET_FORMAT:
            raise InputError(
                f"{path} has ticket format {fields['format']}, and this version reads up to "
                f"{TICKET_FORMAT}. Upgrade lottery-search."
            )
        if fields["format"] > 1:  # Format 1 was written without a checksum.
            require_checksum_key(metadata, path)
        return Card.model_validate(fields)
    except (KeyError, TypeError, RecursionError, json.JSONDecodeError, ValidationError) as error:
        raise InputError(f"{path} is not a ticket. `lottery export` writes one.") from error


def _read_safetensors(path: str | Path) -> tuple[dict[str, str], bytes]:
    """Return the metadata and the content of a safetensors file that passes its checksum."""
    with (local_path := fetch_file(path)).open("rb") as stream:
        content = stream.read(os.fstat(stream.fileno()).st_size)  # A device may have no end.
    verify_checksum(content, path)
    with safe_open(local_path, "numpy") as file:
        return file.metadata() or {}, content
