"""Deterministic serialization of tensors to a safetensors file with a checksum."""

import json
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from lottery.storage.checksums import CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, embed_checksum

_LENGTH_BYTES = 8
"""The size of the header's length field, and the alignment of the tensor data after the header."""


def read_metadata(content: bytes) -> dict[str, str]:
    """Return the metadata in the header of a valid safetensors file."""
    length = int.from_bytes(content[:_LENGTH_BYTES], "little")
    return dict(json.loads(content[_LENGTH_BYTES : _LENGTH_BYTES + length])["__metadata__"])


def serialize_tensors(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    # Safetensors writes metadata keys in a random order, so they are added to its header here.
    content = memoryview(safetensors.torch.save(tensors))
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    entries = {"__metadata__": {CHECKSUM_KEY: CHECKSUM_PLACEHOLDER, **metadata}}
    entries |= json.loads(bytes(content[_LENGTH_BYTES:data_start]))
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    length = len(header).to_bytes(_LENGTH_BYTES, "little")
    return embed_checksum(b"".join([length, header, content[data_start:]]))
