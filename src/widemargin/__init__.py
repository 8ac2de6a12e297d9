"""Support vector machines that reach the same optimum as LIBSVM, many times faster.

Each name is imported when it is first used, so that the command line starts at once and a fit
loads nothing that it does not need.
"""

import lazy_loader

__version__ = "0.2.0.dev0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
