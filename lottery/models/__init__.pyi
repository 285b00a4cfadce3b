from .architecture import Architecture as Architecture
from .names import is_user_network as is_user_network
from .timm_import import import_timm_without_dynamo as import_timm_without_dynamo
