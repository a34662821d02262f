"""Headrace carries experience from many environment workers to one learner.

The public names stand in `__init__.pyi`. Each loads on first use, so `import headrace` brings in neither Ray nor torch.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("connectors", "testing")]
