"""The encoding of a `Sum`'s sparse weights in flash. `decode_terms` in the C kernels reads it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lottery.int8.lowering import find_taps
from lottery.layer_graph.layers import IntArray, Terms

_MAX_BYTE = 255


@dataclass(frozen=True, eq=False)
class TermTable:
    """The entries for the terms that read one source, in the order of the output channels.

    An entry is a weight and a code, of one byte each. The code has the gap from the previous
    entry's source channel, above the bits of the tap index. If there are several taps, a gap that
    does not fit takes a third byte. Entries of weight 0 bridge a gap above 255.
    """

    tap_dy: IntArray
    tap_dx: IntArray
    tap_indices: IntArray
    keeps_cursor: bool
    """Whether gaps continue from one output channel to the next, as in a depthwise convolution.
    Otherwise each output channel starts at source channel 0."""
    entry_counts: IntArray
    """The number of entries of each output channel."""
    gaps: IntArray
    """The gap of each term's entry."""
    filled_terms: IntArray
    """For each entry of weight 0, the index of the term that follows it."""

    @classmethod
    def from_terms(cls, terms: Terms, channel_count: int) -> Self:
        gaps = np.diff(terms.channel, prepend=0)
        keeps_cursor = bool(gaps.min() >= 0)
        starts = np.searchsorted(terms.out, np.arange(channel_count + 1))
        if not keeps_cursor:
            first_terms = starts[starts < len(gaps)]
            gaps[first_terms] = terms.channel[first_terms]
        distant_terms = np.flatnonzero(gaps > _MAX_BYTE)
        filler_counts = (gaps[distant_terms] - 1) // _MAX_BYTE
        gaps[distant_terms] -= _MAX_BYTE * filler_counts
        filled_terms = distant_terms.repeat(filler_counts)
        counts = np.diff(starts) + np.bincount(terms.out[filled_terms], minlength=channel_count)
        return cls(*find_taps(terms), keeps_cursor, counts, gaps, filled_terms)

    @property
    def tap_bits(self) -> int:
        return (len(self.tap_dy) - 1).bit_length()

    @property
    def byte_count(self) -> int:
        """The total length of the records that `encode_records` returns."""
        counts = self.entry_counts
        long_count = np.count_nonzero(self._is_long(self.gaps))
        long_count += len(self.filled_terms) * bool(self.tap_bits)
        return int((counts // _MAX_BYTE + 1 + 2 * counts).sum() + long_count)

    def _is_long(self, gaps: IntArray) -> NDArray[np.bool_]:
        return (gaps >= _MAX_BYTE >> self.tap_bits) & bool(self.tap_bits)

    def encode_records(self, weights: IntArray) -> list[bytes]:
        """Return for each output channel its entry count, as a sum of bytes, and its entries."""
        entries = np.c_[weights, self.tap_indices, self.gaps]
        entries = np.insert(entries, self.filled_terms, [0, 0, _MAX_BYTE], 0)
        is_stored = np.ones(entries.shape, np.bool_)
        is_stored[:, 2] = is_long = self._is_long(entries[:, 2])
        entries[:, 1] += ~is_long * (entries[:, 2] + bool(self.tap_bits)) << self.tap_bits
        ends = self.entry_counts.cumsum()
        return [
            bytes([_MAX_BYTE] * (count // _MAX_BYTE) + [count % _MAX_BYTE])
            + entries[end - count : end][is_stored[end - count : end]].astype(np.uint8).tobytes()
            for count, end in zip(self.entry_counts, ends, strict=True)
        ]
