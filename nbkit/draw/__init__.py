"""Pictures of programs.

`choosing` picks the ops, `groups` nests them, and `tidying` rolls up repeats and drops wrappers, which gives an
`outline`. `fitting` chooses what is open, which gives a `view`. `labels` and `dot` write that down, and
`render` lays it out.
"""

from nbkit.draw.nearby import neighbourhood
from nbkit.draw.paging import view_of
from nbkit.draw.pictures import mimebundle, to_dot, to_file

__all__ = ["mimebundle", "neighbourhood", "to_dot", "to_file", "view_of"]
