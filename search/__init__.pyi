from .analysis.points import Point as Point
from .api import find_tickets as find_tickets
from .api import rebuild_ticket as rebuild_ticket
from .errors import SearchFailed as SearchFailed
from .runs.run import Run as Run
