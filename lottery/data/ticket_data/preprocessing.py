"""Converts single images to a ticket's input pixels, exactly as its training data was decoded."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from lottery.data.decoding import Pixels, load_reduced
from lottery.data.format1.decoding import convert_to_pixels
from lottery.data.history import TicketCard
from lottery.data.pixels import FloatRange, Size, open_image, resize_image


@dataclass(frozen=True)
class Preprocessor:
    size: Size
    float_range: FloatRange | None = None
    is_format1: bool = False

    @classmethod
    def from_card(cls, card: TicketCard) -> Self:
        return cls(card.size, card.float_range, card.format == 1)

    def read_pixels(self, file: Path) -> Pixels:
        with open_image(file) as image:
            return self._decode_image(image)

    def convert_image(self, image: Image.Image) -> Pixels:
        """Return the pixels of `image`, which keeps its size.

        A large JPEG that the caller has already loaded cannot be decoded at the reduced size of
        training, and gives slightly different pixels.
        """
        if isinstance(image, JpegImageFile) and image.tile and image.fp and not image.tell():
            image.fp.seek(0)  # Decoding at a reduced size would shrink the caller's image.
            image = open_image(io.BytesIO(image.fp.read()))
        return self._decode_image(image)

    def _decode_image(self, image: Image.Image) -> Pixels:
        if self.is_format1:
            return convert_to_pixels(image, self.size)
        return resize_image(load_reduced(image, self.size, self.float_range), self.size)
