"""Steps 2 to 4 of the method, as pure functions. The registries import no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
