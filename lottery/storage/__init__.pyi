from .checksums import ChecksumError as ChecksumError
from .disk_cache import DiskCache as DiskCache
from .files import expand_user as expand_user
from .files import is_disk_full as is_disk_full
from .files import validate_path_length as validate_path_length
from .files import write_atomically as write_atomically
from .outputs import validate_output_path as validate_output_path
from .outputs import write_outputs as write_outputs
