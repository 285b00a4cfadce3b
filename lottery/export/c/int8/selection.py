"""The choice of the int8 network to export: calibrated, or fine-tuned if that loses too much."""

from lottery.data.dataset import Dataset
from lottery.export.accuracy_loss import (
    MAX_ACCURACY_LOSS,
    compute_accuracy_loss,
    validate_accuracy_loss,
)
from lottery.export.builder import BuildInputs
from lottery.inference.classifier import Classifier
from lottery.inference.torch_runtime import create_forward
from lottery.int8.fine_tuning import fine_tune_network
from lottery.int8.network import Int8Network
from lottery.int8.quantization import quantize_model
from lottery.metrics.scores import Score


def select_int8_network(inputs: BuildInputs, data: Dataset) -> tuple[Int8Network, float]:
    """Return the network, and the validation accuracy that it loses against the float one."""
    card, train_images, val = inputs.ticket.card, data.splits["train"].images, data.splits["val"]
    network = quantize_model(inputs.model, train_images)
    float_score = Classifier(card, create_forward(inputs.model)).score_split(val)

    def score_network(candidate: Int8Network) -> Score:
        return Score.from_logits(candidate.compute_logits(val.images), val.labels)

    score = score_network(network)
    loss = compute_accuracy_loss(float_score, score)
    # The search has selected this network by its int8 score, which other data may not reproduce.
    if card.figures.is_int8 and score.accuracy >= card.figures.val_accuracy - MAX_ACCURACY_LOSS:
        return network, loss
    if loss > MAX_ACCURACY_LOSS:  # Fine-tuning takes minutes, and a smaller loss is mostly noise.
        tuned = fine_tune_network(network, inputs.model, train_images)
        if (tuned_loss := compute_accuracy_loss(float_score, score_network(tuned))) < loss:
            network, loss = tuned, tuned_loss
    validate_accuracy_loss(loss, inputs)
    return network, loss
