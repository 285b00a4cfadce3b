"""Calling the user's criteria, allocations and freezing policies, and validating their results.

They receive copies, because the arrays are shared with earlier stages.
"""

import inspect
import reprlib
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from lottery.errors import InputError
from lottery.pruning.allocations import LayerScores, apportion_total
from lottery.pruning.criteria import GRADIENT_PARAMETER, takes_gradient
from lottery.pruning.ranking import Values
from lottery.user_code.code import UserCode
from lottery.user_code.randomness import seed_global_generators

_PARAMETERS = {
    "criterion": ("initial", "final"),
    "allocation": ("layers", "total", "rng"),
    "freeze": ("initial", "final"),
}


def validate_method_signature(setting: str, code: UserCode) -> None:
    """Raise `InputError` unless `code` can be called as the value of `setting` is."""
    function, parameters = code.load(), _PARAMETERS[setting]
    expected = f"{code.reference} should be a function of ({', '.join(parameters)})"
    if not callable(function):
        raise InputError(f"{expected}, not {reprlib.repr(function)}.")
    keywords = [GRADIENT_PARAMETER] * (setting == "criterion" and takes_gradient(function))
    try:
        inspect.signature(function).bind(*parameters, **dict.fromkeys(keywords))
    except TypeError as error:
        raise InputError(f"{expected}, but it takes {inspect.signature(function)}.") from error
    except ValueError:  # A compiled function may have no signature.
        pass


def call_criterion(code: UserCode, initial: Values, final: Values, **gradient: Values) -> Values:
    result = _call_on_layer("criterion", code, initial, final, **gradient)
    return _convert_result(result, f"criterion {code.reference}", "scores", len(final), "weight")


def call_freezing_policy(code: UserCode, initial: Values, final: Values) -> Values:
    result = _call_on_layer("freeze", code, initial, final)
    values = _convert_result(result, f"freeze {code.reference}", "values", len(final), "weight")
    return values.astype(np.float32)


def call_allocation(
    code: UserCode, layers: Sequence[LayerScores], total: int, rng: Generator
) -> list[int]:
    """Return the user's counts, corrected for rounding and with at least one weight per layer."""
    subject = f"allocation {code.reference}"
    result = code.call([replace(layer, scores=layer.scores.copy()) for layer in layers], total, rng)
    counts = _convert_result(result, subject, "counts", len(layers), "layer")
    for index, (count, layer) in enumerate(zip(counts, layers, strict=True)):
        if not 0 <= count <= len(layer.scores):
            raise InputError(
                f"The {subject} returned the count {count:g} for layer {index}, which has "
                f"{len(layer.scores)} weights left."
            )
    if abs(counts.sum() - total) > len(layers):
        raise InputError(
            f"The {subject} returned counts whose sum is {counts.sum():.0f}, but total is {total}."
        )
    rounded = [max(1, round(float(count))) for count in counts]
    return rounded if sum(rounded) == total else apportion_total(rounded, layers, total)


def _call_on_layer(
    setting: str, code: UserCode, initial: Values, final: Values, **arrays: Values
) -> Any:
    """Call `code` under a seed that `setting` and `final` determine, as its stage is cached."""
    initial, final = initial.copy(), final.copy()
    with seed_global_generators(zlib.crc32(final.data, zlib.crc32(setting.encode()))):
        return code.call(initial, final, **{name: array.copy() for name, array in arrays.items()})


def _convert_result(result: Any, subject: str, noun: str, count: int, unit: str) -> NDArray[Any]:
    """Return `result` as a flat array of `count` finite floats, or raise `InputError`."""
    expected = f"Expected shape ({count},): one finite number for each {unit}."
    try:
        array = np.array(result.detach().cpu().numpy() if hasattr(result, "detach") else result)
    except TypeError, ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"The {subject} returned {reprlib.repr(result)} as {noun}. {expected}")
    if array.shape != (count,):
        raise InputError(f"The {subject} returned {noun} of shape {array.shape}. {expected}")
    if not (is_finite := np.isfinite(array)).all():
        kind = "NaN" if np.isnan(array).any() else "infinite"
        raise InputError(
            f"The {subject} returned {np.count_nonzero(~is_finite)} {kind} {noun}. {expected}"
        )
    return array if array.dtype == np.float32 else array.astype(np.float64)
