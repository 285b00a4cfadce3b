from .cost_counter import count_dense_macs as count_dense_macs
from .costs import COSTS as COSTS
from .limits import LIMITED_COSTS as LIMITED_COSTS
from .limits import Limits as Limits
from .limits import parse_bytes as parse_bytes
from .scores import Score as Score
from .scores import get_test_fields as get_test_fields
