"""PyTorch: conversions both ways, and a module that runs on fastbp."""

from .._adapting import pickle_as_members_of
from ._conversion import from_module, to_module
from ._module import MLP
from ._operations import Exp, Sin

__all__ = ["MLP", "Exp", "Sin", "from_module", "to_module"]

pickle_as_members_of(__name__, [MLP, Exp, Sin])
