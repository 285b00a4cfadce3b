"""Regular expressions that recognize the files in which a ticket is stored, by their metadata."""

SAFETENSORS_SIGNATURE = rb'"lottery_(checksum|ticket)":|"resize":"stretch, bilinear, antialiased"'
"""Matches a ticket or a plain state dict. One without a checksum has only the `resize` entry."""

ONNX_SIGNATURE = rb"lottery_(checksum|ticket)\x12"
"""Matches a metadata key and the Protobuf tag of its value."""
