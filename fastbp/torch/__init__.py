"""PyTorch: conversions both ways, and a module that runs on fastbp."""

from ._conversion import Exp, Sin, from_module, to_module
from ._module import MLP

__all__ = ["MLP", "Exp", "Sin", "from_module", "to_module"]
