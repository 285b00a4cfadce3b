"""The user's own functions, classes and objects: importing, serializing and hashing them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
