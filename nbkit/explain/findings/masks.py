"""Masks that do not mask: attention still gives weight to what they were meant to hide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from nbkit.explain.clues import made_here
from nbkit.explain.explanation import Clue, Explanation, mistake_in, row_of
from nbkit.explain.failures.shapes import clash
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.history import History
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Family, arguments, is_a, plain

_STEPS = 8
_LINES = 6
# The share of the attention below which a position counts as hidden.
_HIDDEN = 1e-4


def find(inquiry: Inquiry) -> Iterator[Explanation]:
    for node in _last_of_each_line(inquiry.program.nodes):
        if (
            explanation := _of_layer(inquiry, node)
            if is_a(node, Family.ATTENTION)
            else _by_hand(inquiry, node)
        ):
            yield explanation


def causal_length(inquiry: Inquiry, nodes: Iterable[Node]) -> int | None:
    """The length of the sequences, if some attention among these nodes has a triangular mask."""
    for node in _last_of_each_line(nodes):
        if _true_keeps(node) and arguments(node).get("is_causal"):
            length = node.inputs[0].shape[-2]
            return length if isinstance(length, int) else None
        found = (
            _layer_masks(node)
            if is_a(node, Family.ATTENTION)
            else [mask for mask, _ in _masks_before(inquiry, node)]
        )
        for tensor in inquiry.contents(*found):
            if is_causal_mask(tensor):
                return tensor.shape[-1]
    return None


def _true_keeps(node: Node) -> bool:
    """Torch's function and its layers read a mask of bools in opposite ways."""
    return plain(node) == "scaled_dot_product_attention"


def _last_of_each_line(nodes: Iterable[Node]) -> list[Node]:
    attending = (n for n in nodes if (is_a(n, Family.ATTENTION) or plain(n) == "softmax") and n.outputs)
    return list({node.site: node for node in attending if not node.deferred}.values())[-_LINES:]


def _layer_masks(node: Node) -> list[Value]:
    given = (arguments(node).get(name) for name in ("attn_mask", "key_padding_mask"))
    return [mask for mask in given if isinstance(mask, Value) and not mask.requires_grad]


def _of_layer(inquiry: Inquiry, node: Node) -> Explanation | None:
    """Torch's attention adds a mask of floats to the scores, so ones and zeros hide nothing."""
    for mask in _layer_masks(node):
        (tensor,) = inquiry.contents(mask)
        if (marked := _two_kinds(tensor)) is None or not _is_ordered(marked):
            continue
        keeps = _true_keeps(node)
        if tensor.is_floating_point() and (gap := (tensor.max() - tensor.min()).item()) <= 1:
            low, high = tensor.min().item(), tensor.max().item()
            evidence = (
                f"{inquiry.code(mask)} holds {low:g} and {high:g}, and a mask of floats is added to the scores. "
                f"That changes a position's weight by a factor of {torch.tensor(gap).exp():.2g}, and hides none."
            )
            meaning = "may be seen" if keeps else "must be hidden"
            advice = f"Pass a mask of bools that is True for what {meaning}"
            if _is_triangle(marked):
                advice += f": `{inquiry.name(mask)} == {low if _future(marked) == keeps else high:g}`"
            return _explanation(inquiry, node, mask, [], evidence, f"{advice}.")
        seen = marked if keeps or tensor.is_floating_point() else ~marked
        if found := _hides_the_wrong_part(inquiry, node, mask, seen):
            return found
    return None


def _by_hand(inquiry: Inquiry, softmax: Node) -> Explanation | None:
    chain = _to_product(inquiry, softmax)
    if not chain:
        return None
    dim = arguments(softmax).get("dim") or -1
    if dim in (-1, len(softmax.shape or ()) - 1) and (found := _of_whole_rows(inquiry, softmax)):
        return found
    after = [(mask, node) for node in chain[1:] for mask in _masks_of(node)]
    for mask, node in [*_masks_before(inquiry, softmax), *after]:
        marked = _marks_of(inquiry, mask, node)
        if marked is None or not _is_ordered(marked) or dim not in (-1, len(softmax.shape or ()) - 1):
            continue
        (weights,) = inquiry.contents([n for n in chain if not is_a(n, Family.DROPOUT)][-1].outputs[0])
        if clash(marked.shape, weights.shape):
            continue
        marked = marked.expand(weights.shape)
        # A row that is all of one kind says nothing.
        rows = marked.any(dim=-1) & ~marked.all(dim=-1)
        shares = [(weights.float() * kind).sum(dim=-1)[rows] for kind in (marked, ~marked)]
        leak = torch.minimum(*shares).median().item()
        if leak > _HIDDEN:
            evidence = (
                f"In a typical row, the positions on either side of the mask get at least {leak:.0%} of "
                "the attention."
            )
            if leak < 0.01:
                evidence = "In a typical row, the positions on both sides of the mask get attention."
            advice = (
                "A score of 0 is an ordinary score. Hide a position with "
                '`scores = scores.masked_fill(hidden, float("-inf"))`.'
            )
            if not node.writes and not inquiry.users.get(node.outputs[0]):
                advice = (
                    f"`{node.op}` returns a new tensor, and that is thrown away. Assign it to the scores."
                )
            return _explanation(
                inquiry, node, mask, [Clue(softmax.site, "these weights show it", True)], evidence, advice
            )
        seen = marked if shares[0].median() > shares[1].median() else ~marked
        if found := _hides_the_wrong_part(inquiry, node, mask, seen):
            return found
        if (
            (mask, node) in after
            and _is_triangle(marked)
            and (total := (shares[0] + shares[1]).median().item()) < 0.9
        ):
            evidence = (
                f"It comes after the softmax, so a typical row adds up to {total:.2g}, and still depends "
                "on what is hidden."
            )
            advice = 'Mask the scores before the softmax, with `scores.masked_fill(hidden, float("-inf"))`.'
            return _explanation(inquiry, node, mask, [], evidence, advice)
    return None


def _of_whole_rows(history: History, softmax: Node) -> Explanation | None:
    """A padding mask that was given its extra dimension in the wrong place."""
    node = history.maker(softmax.inputs[0])
    mask = arguments(node).get("mask") if node and plain(node) == "masked_fill" else None
    if node is None or not isinstance(mask, Value) or _masks_before(history, softmax):
        return None
    shape = softmax.shape or ()
    if len(shape) < 3 or mask.shape[-2:] != (shape[-1], 1) or shape[-1] == 1:
        return None
    evidence = (
        "It fills whole rows, and the softmax runs along each row: the other rows still see every position."
    )
    return _explanation(
        history, node, mask, [], evidence, "Make it mark columns: swap its last two dimensions, with `.mT`."
    )


def _keeps_shape(node: Node) -> bool:
    families = Family.BY_ELEMENT | Family.CAST | Family.DROPOUT | Family.MASK | Family.OVERWRITES
    return is_a(node, families) or plain(node) == "masked_fill"


def _to_product(history: History, softmax: Node) -> list[Node]:
    """The softmax and the ops after it, if its result goes on to weigh some values."""
    chain = [softmax]
    for _ in range(_STEPS):
        users = [user for user in history.users.get(chain[-1].outputs[0], ()) if user.outputs]
        if any(is_a(user, Family.PRODUCT) and not any(v.is_weight for v in user.inputs) for user in users):
            return chain
        following = [user for user in users if _keeps_shape(user) and user.shape == softmax.shape]
        if not following:
            unsqueezed = [user.outputs[0] for user in users if is_a(user, Family.RESHAPE)]
            later = [user for value in unsqueezed for user in history.users.get(value, ())]
            return chain if any(is_a(user, Family.PRODUCT) or plain(user) == "mul" for user in later) else []
        chain.append(following[0])
    return []


def _masks_before(history: History, softmax: Node) -> list[tuple[Value, Node]]:
    """The tensors that were applied to the scores on their way into a softmax, each with its op."""
    found: list[tuple[Value, Node]] = []
    scores = softmax.inputs[0]
    for _ in range(_STEPS):
        for user in history.users.get(scores, ()):
            if (
                plain(user) == "masked_fill"
                and user.outputs
                and not (user.name or history.users.get(user.outputs[0]))
            ):
                found += [(mask, user) for mask in _masks_of(user)]
        node = history.maker(scores)
        if node is None or not _keeps_shape(node) or (earlier := _scores_of(node)) is None:
            break
        found += [(mask, node) for mask in _masks_of(node)]
        scores = earlier
    return found


def _scores_of(node: Node) -> Value | None:
    floats = [v for v in node.tensors if v.shape == node.shape and v.dtype and v.dtype.is_floating_point]
    return max(floats, key=lambda value: value.requires_grad, default=None)


def _marks_of(inquiry: Inquiry, mask: Value, node: Node) -> torch.Tensor | None:
    (tensor,) = inquiry.contents(mask)
    return _two_kinds(tensor != 0 if mask in node.outputs else tensor)


def _masks_of(node: Node) -> list[Value]:
    if is_a(node, Family.MASK):
        # `scores.tril()` is its own mask.
        return list(node.outputs)
    others = [value for value in node.tensors if value is not _scores_of(node) and not value.requires_grad]
    return [value for value in others if value.shape and value.shape[-1] != 1]


def _two_kinds(mask: torch.Tensor) -> torch.Tensor | None:
    """Where it has the larger of its two values; None unless it has exactly two."""
    if not mask.dim() or mask.shape[-1] < 3 or len(kinds := mask.unique()) != 2:
        return None
    return mask == kinds[1]


def _is_ordered(marked: torch.Tensor) -> bool:
    """Padding and causal masks change only once along a row. A graph's edges, used as a bias, do not."""
    return bool(((marked[..., 1:] != marked[..., :-1]).sum(dim=-1) <= 1).all())


def _is_triangle(marked: torch.Tensor) -> bool:
    if marked.dim() < 2 or marked.shape[-1] != marked.shape[-2]:
        return False
    above = torch.ones_like(marked).triu(1)
    return torch.equal(marked, above) or torch.equal(marked, ~above)


def _future(seen: torch.Tensor) -> bool:
    """Whether a triangle is the part above the diagonal."""
    return bool(seen[..., 0, -1].all())


def _hides_the_wrong_part(
    inquiry: Inquiry, node: Node, mask: Value, seen: torch.Tensor
) -> Explanation | None:
    """`seen` is where the attention does go."""
    invert = "Invert it. For a mask of bools, `~` does that."
    square = seen.dim() > 1 and seen.shape[-1] == seen.shape[-2]
    everything = torch.ones_like(seen)
    if square and torch.equal(seen, everything.triu(1)):
        evidence, advice = (
            "It is the wrong way round: each position sees only its future, and not even itself.",
            invert,
        )
    elif (
        square
        and torch.equal(seen, everything.triu())
        and len({other.source for other in _last_of_each_line(inquiry.program.nodes)}) == 1
    ):
        # With a second attention, this may be the backward half of a pair.
        evidence = "It is transposed: each position sees its future, and not its past."
        advice = "Swap `triu` and `tril` where it is made."
    elif square and seen.shape[-1] > 3 and torch.equal(seen, everything.tril(1)):
        evidence = (
            "It is off by one: each position sees the next one, which is the one that it is to predict."
        )
        advice = "Lower the `diagonal` of its `triu` or `tril` by 1."
    elif _shows_only_padding(inquiry, mask, seen):
        evidence, advice = (
            "It is the wrong way round: it hides the tokens, and shows only the padding.",
            invert,
        )
    else:
        return None
    return _explanation(inquiry, node, mask, [], evidence, advice)


def _shows_only_padding(inquiry: Inquiry, mask: Value, seen: torch.Tensor) -> bool:
    """Whether it was made from some tokens, and every position that can be seen holds the same one."""
    layout = (seen.shape[0], seen.shape[-1])
    behind = inquiry.upstream([mask], lambda value: value.shape[-1:] == layout[1:])
    tokens = [value for value in behind if value.dtype is torch.int64 and tuple(value.shape) == layout]
    if not tokens or seen.dim() < 2:
        return False
    (ids,), shown = inquiry.contents(tokens[0]), seen.reshape(layout[0], -1, layout[1]).any(dim=1)
    return len(ids[shown].unique()) == 1 and len(ids[~shown].unique()) > 2


def is_causal_mask(tensor: torch.Tensor) -> bool:
    return (marked := _two_kinds(tensor)) is not None and _is_triangle(marked)


def _explanation(
    history: History, node: Node, mask: Value, clues: list[Clue], evidence: str, advice: str
) -> Explanation:
    def is_mask(value: Value) -> bool:
        return (
            value.shape[-1:] == mask.shape[-1:] and not value.requires_grad and value.dtype is not torch.int64
        )

    start = history.entry(mask, is_mask)
    made = [Clue(clue.site, "the mask begins here") for clue in made_here(history, start, "")]
    named = [v for v in history.upstream([mask], is_mask) if v.name and is_mask(v) and v is not start]
    made += [Clue(value.site, f"{history.code(value)} is made from it", obvious=True) for value in named[:2]]
    found = mistake_in(
        node, "the mask does not hide what it should", "does not mask", [*made, *clues], evidence, advice
    )
    found.rows = [row_of(history, mask if mask.name else next(iter(named), start if start.name else mask))]
    return found
