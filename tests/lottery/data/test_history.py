import numpy as np
import pytest

from lottery import InputError
from lottery.data.history import decode_identities, encode_identities, mask_members

IDENTITIES = np.random.default_rng(0).integers(2**64, size=110_000, dtype=np.uint64)


def test_every_encoded_image_is_recognised_and_no_other_in_under_five_characters_each():
    text = encode_identities(IDENTITIES[:6000], IDENTITIES[4000:10_000])
    is_member = mask_members(IDENTITIES, decode_identities(text))
    assert np.flatnonzero(is_member).tolist() == list(range(10_000))
    assert len(text) < 50_000


def test_a_decoded_set_can_be_inherited():
    inherited = decode_identities(encode_identities(IDENTITIES[:50]))
    assert encode_identities(inherited, IDENTITIES[40:99]) == encode_identities(IDENTITIES[:99])


def test_an_empty_set_is_decoded_and_a_corrupt_one_is_refused():
    assert len(decode_identities("")) == len(decode_identities(encode_identities([]))) == 0
    with pytest.raises(InputError, match="training images is corrupt"):
        decode_identities("not deflated")
