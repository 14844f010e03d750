"""Families of ops that the reports treat alike, under the names that `history.plain` gives them."""

from nbkit.graph.ops import words

MOVES = words("transpose permute t T mT swapaxes swapdims movedim moveaxis")
RESHAPES = words("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
CONVOLUTIONS = words("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
# Each element of the result comes from the elements at the same position.
BY_ELEMENT = words(
    """add sub rsub mul div rdiv neg square pow abs sqrt log exp sigmoid tanh relu clamp round float to
    double long int detach clone contiguous gt lt ge le eq ne where minimum maximum softplus"""
)
