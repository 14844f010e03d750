"""Until their users ask the op table."""

from nbkit.graph.ops import Family, members

MOVES, RESHAPES = members(Family.MOVE), members(Family.RESHAPE)
CONVOLUTIONS, BY_ELEMENT = members(Family.CONVOLUTION), members(Family.BY_ELEMENT)
