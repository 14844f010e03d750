"""Weights that are not trained: no optimizer holds them, or no gradient arrives."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from nbkit.explain.explanation import Clue, Explanation, row_of
from nbkit.explain.findings.loop_order import is_step, optimizer_site
from nbkit.explain.history import History, is_from_outside
from nbkit.explain.missing_gradients import cut_by, through_python
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, is_a, plain
from nbkit.source.constructors import made_at

_FREEZE = "To freeze a layer on purpose, use `.requires_grad_(False)`."


def find(history: History) -> Iterator[Explanation]:
    steps = {node.site: node for node in history.program.nodes if is_step(node)}
    latest = max(steps.values(), key=history.order.__getitem__, default=None)
    for step in steps.values() if latest else ():
        backward = next((node for node in reversed(history.before(step)) if node.kind is Kind.BACKWARD), None)
        if backward is None or latest is None or step.site.run is not latest.site.run:
            continue
        if explanation := _cut_off(history, step, backward) or (
            step is latest and _untrained(history, step, backward)
        ):
            yield explanation


def _some(history: History, weights: list[Value]) -> str:
    return history.code(weights[0]) + (f" and {len(weights) - 1} more" if len(weights) > 1 else "")


def _cut_off(history: History, step: Node, backward: Node) -> Explanation | None:
    """Weights of the optimizer that the loss was computed from, and that no backward pass has reached."""
    nodes = [node for node in history.program.nodes if node.site.run is step.site.run]
    filled = {-memory for node in nodes if not node.resets for memory in node.writes if memory < 0}
    by_hand = {-node.writes[0] for node in nodes if node.op == "set_grad" and len(node.inputs) > 1}
    missed = [v for v in step.touches if v.requires_grad and v.memory not in filled | by_hand]
    if not missed:
        return None
    everything = all(value.memory not in filled for value in step.touches)
    behind = list(history.upstream(backward.inputs[:1]))
    if (found := _where_it_is_cut(history, behind, missed, everything)) is None:
        return None
    clues, advice, missed = found
    what = "any weight, so the optimizer changes nothing" if everything else _some(history, missed)
    return Explanation(
        f"Likely mistake: no gradient reaches {what}",
        step,
        clues=clues,
        closing=[advice if everything else f"{advice} {_FREEZE}"],
        mark="gets no gradients",
    )


def _where_it_is_cut(
    history: History, behind: list[Value], missed: list[Value], everything: bool
) -> tuple[list[Clue], str, list[Value]] | None:
    for value in behind:
        node = history.program.producer.get(value)
        if node is None or node.kind is not Kind.OP or (value.requires_grad and not value.is_weight):
            continue
        operands = node.tensors
        if value.is_weight and operands and not operands[0].requires_grad:
            # In `t.detach().requires_grad_()` the link is dropped one op earlier.
            behind += [earlier for earlier in history.upstream(operands) if earlier not in behind]
        # Code that asks for `no_grad`, or takes a decision, around a part of a model means it.
        meant = not node.ambient.grad or not is_a(node, Family.DETACH | Family.FROM_DATA | Family.CAST)
        if not any(operand.requires_grad for operand in operands) or (meant and not everything):
            continue
        sources = set(history.upstream(operands))
        if lost := [weight for weight in missed if weight in sources]:
            note, advice = cut_by(node, value)
            return [Clue(node.site, note)], advice, lost
    if (clues := through_python(history, behind)) and (lost := _before_python(history, clues[-1], missed)):
        return clues, "Python and NumPy numbers have no gradient. Keep tensors throughout.", lost
    return None


def _before_python(history: History, read: Clue, missed: list[Value]) -> list[Value]:
    node = next(node for node in reversed(history.program.nodes) if node.site is read.site)
    sources = set(history.upstream(node.inputs))
    return [weight for weight in missed if weight in sources]


def _untrained(history: History, step: Node, backward: Node) -> Explanation | None:
    """Parameters that get gradients, while an optimizer steps without them."""
    # An optimizer of other tensors, such as an image, is not meant to train the model.
    if not any(map(_is_parameter, step.touches)) or not (left := _left_out(history, backward)):
        return None
    site = optimizer_site(step)
    clues = [Clue(site, "the optimizer gets its parameters here")] if site else []
    made = history.program.producer[left[0]]
    user = next((node for node in history.users[left[0]] if node.scope and node.scope.parent), None)
    if made.scope is not None or (made.repeat and any(frame.loops for frame in made.stack) and user is None):
        where = "in `__init__`, as an attribute of the model" if made.scope else "before the loop"
        return Explanation(
            "Likely mistake: the optimizer never updates a layer that is made anew on every pass",
            step,
            clues=[Clue(made.site, "each pass makes a new layer here, with new random weights")],
            closing=[f"Make the layer once, {where}, and only call it here."],
            mark="misses some parameters",
        )
    if user is not None and not _is_held(user):
        clues = [Clue(made.site, "the model does not know of the layers that are made here")]
        advice = (
            "`parameters()` does not look inside a plain list or dict. "
            "Wrap it in `nn.ModuleList(...)` or `nn.ModuleDict(...)`, and make the optimizer again."
        )
    else:
        advice = (
            "An optimizer updates only the parameters that it was given. Make it again, after the model is "
            f"complete, with all of them. {_FREEZE}"
        )
    return Explanation(
        f"Likely mistake: the optimizer never updates {_some(history, left)}",
        step,
        [row_of(history, value) for value in left],
        clues,
        [advice],
        mark="misses some parameters",
    )


def _is_held(user: Node) -> bool:
    assert user.scope is not None
    model, layer = user.scope.outermost.module.get(), user.scope.module.get()
    return model is None or any(module is layer for module in model.modules())


def _left_out(history: History, backward: Node) -> list[Value]:
    program = history.program
    parameters = {v.memory: v for node in program.nodes for v in node.inputs if _is_parameter(v)}
    reached = [parameters[-memory] for memory in sorted(backward.writes)[::-1] if -memory in parameters]
    # Weights that were loaded, or are updated in another way, are left alone on purpose.
    nodes = (*(program.startup.nodes if program.startup else ()), *program.nodes)
    managed = {memory for node in nodes if _manages(node) for memory in node.writes}
    optimizers = [made for made in made_at if isinstance(made, torch.optim.Optimizer)]
    held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    # A model from before the recording may be pretrained, or have an optimizer that has not been seen.
    return [
        value
        for value in reached
        if value.memory not in managed
        and not is_from_outside(value)
        and not value.tracked.copied
        and not (value.live and id(value.live.get()) in held)
    ]


def _is_parameter(value: Value) -> bool:
    return value.live is not None and value.live.role == "parameter"


def _manages(node: Node) -> bool:
    # Some initialisers end by scaling and shifting, but not by another tensor.
    loads = plain(node) in ("copy", "set_data")
    computes = node.kind is Kind.OP and len(node.inputs) > 1 and not is_a(node, Family.CAST)
    return bool(node.writes) and (is_step(node) or loads or computes)
