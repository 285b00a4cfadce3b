from .channel_groups import find_channel_groups as find_channel_groups
from .controls import get_round_controls as get_round_controls
from .controls import validate_controls as validate_controls
from .settings import CHOICES as CHOICES
from .settings import METHOD_SETTINGS as METHOD_SETTINGS
from .settings import Settings as Settings
from .user_methods import validate_method_signature as validate_method_signature
