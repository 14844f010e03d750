"""Pictures of programs.

`groups` nests the ops and `rolling` rolls up repeats, which gives an `outline`. `folding` chooses
what is open, which gives a `view`. `labels` and `dot` write that down, and `render` lays it out.
"""

from nbkit.draw.nearby import neighbourhood
from nbkit.draw.pictures import mimebundle, to_dot, to_file
from nbkit.draw.view import fitted

__all__ = ["fitted", "mimebundle", "neighbourhood", "to_dot", "to_file"]
