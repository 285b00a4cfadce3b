from .card import Card as Card
from .card import Figures as Figures
from .card import read_card as read_card
from .footprint import add_footprint as add_footprint
