"""Weights that are not trained: no optimizer holds them, or no gradient arrives."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from nbkit.explain.explanation import Clue, Explanation, mistake, row_of
from nbkit.explain.history import History, is_from_outside, is_held, loop_depth, title
from nbkit.explain.missing_gradients import cut_by, through_python
from nbkit.explain.optimizers import is_step, optimizer_clues, sets_gradient
from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, facts, is_a, plain
from nbkit.source.constructors import made_at

# Where the gradient stops, what to do, and the weights that are behind it.
_Cut = tuple[list[Clue], str, list[Value]]
# How many passes make a loop, and not a few experiments.
_MANY = 8
_FREEZE = "To freeze a layer on purpose, use `.requires_grad_(False)`."


def find(history: History) -> Iterator[Explanation]:
    steps = {node.site: node for node in history.program.nodes if is_step(node)}
    latest = max(steps.values(), key=history.order.__getitem__, default=None)
    for step in steps.values() if latest else ():
        backward = next((node for node in reversed(history.before(step)) if node.kind is Kind.BACKWARD), None)
        if backward is None or latest is None or step.site.run is not latest.site.run:
            continue
        found = _cut_off(history, step, backward)
        if found is None and step is latest:
            found = _untrained(history, step, backward) or _made_anew(history, step, backward)
        if found is not None:
            yield found
    if found := _left_out_by_hand(history):
        yield found


def _some(history: History, weights: list[Value]) -> str:
    return history.code(weights[0]) + (f" and {len(weights) - 1} more" if len(weights) > 1 else "")


def _cut_off(history: History, step: Node, backward: Node) -> Explanation | None:
    """Weights of the optimizer that the loss was computed from, and that no backward pass has reached."""
    nodes = [node for node in history.program.nodes if node.site.run is step.site.run]
    filled = {-memory for node in nodes if not node.resets for memory in node.writes if memory < 0}
    by_hand = {-node.writes[0] for node in nodes if sets_gradient(node)}
    missed = [v for v in step.touches if v.requires_grad and v.memory not in filled | by_hand]
    # The loop may set them in another way, as it does an average of weights.
    looped = {
        m for node in nodes if node.repeat and _manages(node) and not is_step(node) for m in node.writes
    }
    if not (missed := [value for value in missed if value.memory not in looped or not value.requires_grad]):
        return None
    everything = all(value.memory not in filled for value in step.touches)
    if everything and _left_out(history, backward, copies=True):
        # The gradients go to another model.
        return None
    behind = list(history.upstream(backward.inputs[:1]))
    found = _where_it_is_cut(history, behind, missed, everything) or _result_unused(history, backward, missed)
    if found is None:
        return None
    clues, advice, missed = found
    what = "any weight, so the optimizer changes nothing" if everything else _some(history, missed)
    advice = advice if everything else f"{advice} {_FREEZE}"
    return mistake(f"no gradient reaches {what}", step, "gets no gradients", clues, advice)


def _result_unused(history: History, backward: Node, missed: list[Value]) -> _Cut | None:
    """A layer that the model calls, and whose result it neither uses nor returns."""
    for weight in missed:
        uses = [node for node in history.users[weight] if node.scope and node.repeat and node.kind is Kind.OP]
        if not uses or (scope := uses[-1].scope) is None or not uses[-1].ambient.grad:
            continue
        call, after = scope.outermost, [uses[-1], *history.downstream(uses[-1].outputs)]
        if call is scope or not isinstance(call.result, Tracked) or call.site.run is not backward.site.run:
            continue
        results = [value.tracked for node in after for value in node.outputs]
        kept = any(result is call.result or result.ref() is not None for result in results)
        inside = all(node.scope and node.scope.outermost is call and not node.guard for node in after)
        if (
            inside
            and not kept
            and len(after[-1].stack) > len(call.site.frames)
            and after[-1].source != call.site.source
        ):
            clue = Clue(after[-1].site, f"nothing uses the result of {title(after[-1])}")
            lost = [value for value in missed if any(value in node.inputs for node in after)]
            return [clue], "Pass that result on to the next layer.", lost
    return None


def _where_it_is_cut(
    history: History, behind: list[Value], missed: list[Value], everything: bool
) -> _Cut | None:
    for value in behind:
        node = history.program.producer.get(value)
        if node is None or node.kind is not Kind.OP or (value.requires_grad and not value.is_weight):
            continue
        operands = node.tensors
        if value.is_weight and operands and not operands[0].requires_grad:
            # In `t.detach().requires_grad_()` the link is dropped one op earlier.
            behind += [earlier for earlier in history.upstream(operands) if earlier not in behind]
        # Code that asks for `no_grad`, or takes a decision, around a part of a model means it.
        # A threshold between two layers is no such decision, but an activation with no slope.
        threshold = facts(node).symbol in (">", "<", ">=", "<=") and history.has_layer_after(node)
        drops = is_a(node, Family.DETACH | Family.FROM_DATA | Family.CAST)
        meant = not node.ambient.grad or not (drops or threshold)
        if not any(operand.requires_grad for operand in operands) or (meant and not everything):
            continue
        sources = set(history.upstream(operands))
        if lost := [weight for weight in missed if weight in sources]:
            note, advice = cut_by(node, value)
            if threshold and node.ambient.grad:
                advice = "Use an activation that has a slope, such as `sigmoid` or `relu`."
            return [Clue(node.site, note)], advice, lost
    if (clues := through_python(history, behind)) and (lost := _before_python(history, clues[-1], missed)):
        return clues, "Python and NumPy numbers have no gradient. Keep tensors throughout.", lost
    return None


def _before_python(history: History, read: Clue, missed: list[Value]) -> list[Value]:
    node = next(node for node in reversed(history.program.nodes) if node.site is read.site)
    sources = set(history.upstream(node.inputs))
    return [weight for weight in missed if weight in sources]


def _untrained(history: History, step: Node, backward: Node) -> Explanation | None:
    """Weights that get gradients, while an optimizer steps without them."""
    unrelated = all(-value.memory not in backward.writes for value in step.touches)
    # An optimizer of other tensors, such as an image, is not meant to train the model.
    left = _left_out(history, backward, unrelated) if any(map(_is_parameter, step.touches)) else []
    if not (left := left or _plain_weights(history, backward)):
        return None
    made = history.program.producer[left[0]]
    user = next((node for node in history.users[left[0]] if node.scope and node.scope.parent), None)
    clues = optimizer_clues(step, "the optimizer gets its parameters here")
    mark, problem = "misses some parameters", f"the optimizer never updates {_some(history, left)}"
    if made.scope is not None or (made.repeat and any(frame.loops for frame in made.stack) and user is None):
        where = "in `__init__`, as an attribute of the model" if made.scope else "before the loop"
        return mistake(
            "the optimizer never updates a layer that is made anew on every pass",
            step,
            mark,
            [Clue(made.site, "each pass makes a new layer here, with new random weights")],
            f"Make the layer once, {where}, and only call it here.",
        )
    uses = [node for node in history.users[left[0]] if node.kind is Kind.OP and node.outputs]
    if user is not None and user.scope is not None and not is_held(user.scope):
        clues = [Clue(made.site, "the model does not know of the layers that are made here")]
        advice = (
            "`parameters()` does not look inside a plain list or dict. "
            "Wrap it in `nn.ModuleList(...)` or `nn.ModuleDict(...)`, and make the optimizer again."
        )
    elif uses and not left[0].name and is_a(uses[-1], Family.CAST):
        problem = "the optimizer never updates a parameter that was converted after it was made"
        clues = [Clue(uses[-1].site, f"`{uses[-1].op}` gives a copy, which is no parameter")]
        advice = "Convert the tensor first, and wrap it last: `nn.Parameter(tensor.to(...))`."
    elif not _is_parameter(left[0]) and uses[-1].scope is not None:
        problem = f"the optimizer never updates a plain tensor of `{uses[-1].module}`"
        clues = [Clue(made.site, "this is a plain tensor, which `parameters()` does not list")]
        advice = "Wrap it in `nn.Parameter(...)`, and make the optimizer again."
    elif unrelated:
        clues = [*clues, Clue(made.site, "the model that is being trained is made here")]
        cell = clues[0].site.run.cell
        again = (
            f": run In[{cell}] again" if cell and cell < (made.site.run.cell or 0) else ", after the model"
        )
        advice = f"The optimizer still holds the weights of another model. Make it for this one{again}."
    else:
        advice = (
            "An optimizer updates only the parameters that it was given. Make it again, after the model is "
            f"complete, with all of them. {_FREEZE}"
        )
    found = mistake(problem, step, mark, clues, advice)
    found.rows = [row_of(history, value) for value in left if value.name]
    return found


def _made_anew(history: History, step: Node, backward: Node) -> Explanation | None:
    """A model and its optimizer, made inside the loop: each gets one update, and is then thrown away."""
    made = [history.program.producer[weight] for weight in step.touches]
    if step.repeat < _MANY or not made or any(weight.tracked.copied for weight in step.touches):
        return None
    earlier = next(
        (node for node in reversed(history.before(step)) if node.site is step.site and is_step(node)), None
    )
    if earlier is None or not set(earlier.writes).isdisjoint(step.writes):
        return None
    # A loop of its own around the step shows that each model is meant to be one experiment.
    if loop_depth(step) > loop_depth(made[0]):
        return None
    # Weights that take over their values from earlier ones do go on learning.
    writers = [node for weight in step.touches for node in history.writers(weight.memory) if node is not step]
    starts = [history.program.producer[v] for v in history.upstream(v for node in made for v in node.tensors)]
    if (
        any(node.repeat < step.repeat or node.live for node in starts)
        or not all(n.repeat for n in made)
        or any(map(_manages, writers))
    ):
        return None
    return mistake(
        "the model is made anew on every pass, so it forgets what it has learned",
        step,
        "starts afresh each time",
        [Clue(made[0].site, "each pass makes new random weights here")],
        "Make the model and its optimizer once, before the loop.",
    )


def _left_out_by_hand(history: History) -> Explanation | None:
    """The same as `_untrained`, for a loop that updates some weights itself."""
    backward = next(
        (n for n in reversed(history.program.nodes) if n.kind is Kind.BACKWARD and n.writes), None
    )
    later = [n for n in history.after(backward) if n.site.run is backward.site.run] if backward else []
    if backward is None or backward.repeat < _MANY or any(map(is_step, later)):
        return None
    updates = [node for node in later if any(m > 0 and -m in backward.writes for m in node.writes)]
    if not updates:
        return None
    # A loop that asks for a gradient, and gets None, meant to train that weight.
    asked = [
        n.inputs[0] for n in later if n.guard and n.guard.what == "gradient" and n.inputs[0].requires_grad
    ]
    missed = [value for value in asked if value.is_weight and not history.writers(-value.memory)]
    if cut := _where_it_is_cut(history, list(history.upstream(backward.inputs[:1])), missed, False):
        clues, advice, missed = cut
        return mistake(
            f"no gradient reaches {_some(history, missed)}", updates[0], "gets no gradients", clues, advice
        )
    parameters = {v.memory for v in history.program.producer if _is_parameter(v)}
    of_model = any(not parameters.isdisjoint(node.writes) for node in updates)
    if not (left := _left_out(history, backward) if of_model else _plain_weights(history, backward)):
        return None
    advice = (
        "It gets a gradient on every pass. Update it with the others, or make it without `requires_grad`."
    )
    found = mistake(f"nothing updates {_some(history, left)}", updates[0], "misses some weights", [], advice)
    found.rows = [row_of(history, value) for value in left]
    return found


def _unmanaged(history: History, backward: Node) -> list[Value]:
    """What a backward pass fills, but for weights that were loaded, or are updated in some way."""
    program = history.program
    weights = {v.memory: v for node in program.nodes for v in node.inputs if v.is_weight}
    reached = [weights[-memory] for memory in sorted(backward.writes)[::-1] if -memory in weights]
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
        and not (value.live and id(value.live.get()) in held)
    ]


def _left_out(history: History, backward: Node, copies: bool = False) -> list[Value]:
    """A copy of a model is most often meant to stay as it is."""
    return [v for v in _unmanaged(history, backward) if _is_parameter(v) and (copies or not v.tracked.copied)]


def _plain_weights(history: History, backward: Node) -> list[Value]:
    """Tensors that are used as weights are. An input can require a gradient too, but that meets a weight."""

    def weighs(value: Value, node: Node) -> bool:
        others = [operand for operand in node.tensors if operand is not value]
        matrix = is_a(node, Family.PRODUCT | Family.CONVOLUTION) and len(value.shape) > 1
        bias = plain(node) == "add" and all(
            v.requires_grad and len(v.shape) > len(value.shape) for v in others
        )
        return (matrix or bias) and bool(others) and not any(operand.is_weight for operand in others)

    found = []
    for value in _unmanaged(history, backward) if backward.repeat else ():
        uses = [
            node for node in history.users[value] if node.kind is Kind.OP and node.repeat and node.outputs
        ]
        # Code that differentiates by it, as for a differential equation, takes it for an input.
        asked_about = any(node.kind is Kind.BACKWARD for node in history.users[value])
        if not (_is_parameter(value) or asked_about) and uses and all(weighs(value, node) for node in uses):
            found.append(value)
    return found


def _is_parameter(value: Value) -> bool:
    return value.live is not None and value.live.role == "parameter"


def _manages(node: Node) -> bool:
    if not node.writes:
        return False
    # Some initialisers end by scaling and shifting, but not by another tensor.
    loads = is_a(node, Family.LOADS)
    computes = node.kind is Kind.OP and len(node.inputs) > 1 and not is_a(node, Family.CAST)
    return is_step(node) or loads or computes
