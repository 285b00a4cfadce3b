import pytest

from lottery.storage import ChecksumError
from lottery.storage.checksums import (
    CHECKSUM_KEY,
    CHECKSUM_PLACEHOLDER,
    embed_checksum,
    verify_checksum,
)


def test_every_flipped_bit_is_detected_including_those_of_the_key_and_the_checksum():
    content = embed_checksum(f"header {CHECKSUM_KEY}={CHECKSUM_PLACEHOLDER} tensors".encode())
    verify_checksum(content, "file")
    for bit_index in range(8 * len(content)):
        corrupted = bytearray(content)
        corrupted[bit_index // 8] ^= 1 << bit_index % 8
        with pytest.raises(ChecksumError, match="file does not match"):
            verify_checksum(bytes(corrupted), "file")
