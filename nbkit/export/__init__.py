"""A graph as Python source, or as a `torch.fx.GraphModule`. Both are written from one `Outline`."""

from nbkit.export.fx import to_fx
from nbkit.export.python import to_python

__all__ = ["to_fx", "to_python"]
