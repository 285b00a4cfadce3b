"""Calibration of a ticket that was stored without it."""

from dataclasses import replace

import numpy as np

from lottery.data.dataset import Dataset
from lottery.inference.classifier import Classifier
from lottery.inference.torch_runtime import create_feature_forward, create_forward
from lottery.models.pooled_inputs import select_feature_layers
from lottery.tickets.ticket import Ticket


def calibrate_ticket(ticket: Ticket, data: Dataset) -> Ticket:
    """Return `ticket` with a temperature and an out-of-distribution test, if it can have them."""
    if ticket.card.temperature is not None or not has_own_val_split(data):
        return ticket
    model = ticket.model()
    layers = select_feature_layers(model, data.size)
    classifier = Classifier(
        ticket.card, create_forward(model), create_feature_forward(model, layers)
    )
    card_fields = classifier.fit_calibration(data, layers).card_fields
    return replace(ticket, card=ticket.card.model_copy(update=card_fields))


def has_own_val_split(data: Dataset) -> bool:
    """Return False if training images stand in for a ticket's missing validation images."""
    return not np.array_equal(data.splits["val"].images, data.splits["train"].images)
