"""Why a model behaves as it does: its geometry, its optimality, and how it compares with others."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
