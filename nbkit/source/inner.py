"""The user's lines inside a call that is one node, such as LBFGS's closure. Only a traceback has them."""

from __future__ import annotations

import itertools
import traceback

from nbkit.graph.node import Node
from nbkit.graph.origin import Site
from nbkit.source.files import code_frame_of, is_ours


def down_to_error(node: Node, error: BaseException) -> Node:
    """The node, with a stack that goes on to the last line of the user's that the error passed."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    inner = [code_frame_of(frame).frozen for frame in frames if not is_ours(frame.f_code.co_filename)]
    inner = list(itertools.dropwhile(lambda frame: frame.library, reversed(inner)))[::-1]
    return node.copy(site=Site((*node.site.frames, *inner), node.site.run)) if inner else node
