"""The validation accuracy that quantization loses, and its limit."""

from lottery.errors import InputError
from lottery.export.builder import BuildInputs
from lottery.metrics.scores import Score

MAX_ACCURACY_LOSS = 0.01
"""The validation accuracy that quantization may lose without `Request.accept_loss`."""


def compute_accuracy_loss(float_score: Score, int8_score: Score) -> float:
    """Return the larger of the losses in accuracy and in balanced accuracy, from 0 to 1."""
    loss = max(
        float_score.accuracy - int8_score.accuracy,
        float_score.balanced_accuracy - int8_score.balanced_accuracy,
    )
    return round(loss, 9)


def validate_accuracy_loss(loss: float, inputs: BuildInputs) -> None:
    if loss > MAX_ACCURACY_LOSS and not inputs.request.accept_loss:
        raise InputError(
            f"In int8, ticket {inputs.ticket.card.ticket} loses {100 * loss:.2f} points on "
            "validation data, so it was not written. Omit --int8, or add --accept-loss."
        )
