"""Users' states and parameters, to and from flat rows of reals."""

from bridge.structure.arrays import to_numpy
from bridge.structure.partition import ArrayPartition
from bridge.structure.structure import Structure, parameter_structure, state_structure

__all__ = ["ArrayPartition", "Structure", "parameter_structure", "state_structure", "to_numpy"]
