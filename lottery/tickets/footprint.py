"""The RAM and flash of a ticket whose card lacks them, as in format 1."""

from dataclasses import replace

from lottery.int8.footprint import compute_footprint
from lottery.tickets.ticket import Ticket


def add_footprint(ticket: Ticket) -> Ticket:
    """Return `ticket` with `ram_bytes` and `flash_bytes`, unless it has no int8 C export."""
    card = ticket.card
    if card.figures.ram_bytes or not (footprint := compute_footprint(ticket.model(), card.size)):
        return ticket
    figures = card.figures.model_copy(update=vars(footprint))
    return replace(ticket, card=card.model_copy(update={"figures": figures}))
