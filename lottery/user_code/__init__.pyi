from .code import UserCode as UserCode
from .code import UserCodeError as UserCodeError
from .code import read_user_code as read_user_code
from .code import use_user_code as use_user_code
from .code import write_user_code as write_user_code
from .references import create_reference as create_reference
from .references import is_reference as is_reference
