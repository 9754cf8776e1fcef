"""Recurrent layers with complex states, and the pieces to build others from."""

from torch_polar.nn import functional
from torch_polar.nn.activation import ModReLU
from torch_polar.nn.lru import LRU
from torch_polar.nn.unitary import EUNN, EUNNCell, UnitaryRNN, UnitaryRNNCell

__all__ = ["EUNN", "LRU", "EUNNCell", "ModReLU", "UnitaryRNN", "UnitaryRNNCell", "functional"]
