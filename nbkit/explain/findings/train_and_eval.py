"""Evaluating with dropout or batch norm still in training mode."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbkit.explain.clues import block_clues
from nbkit.explain.explanation import Explanation
from nbkit.explain.history import History, title
from nbkit.graph.node import Kind, Node
from nbkit.graph.ops import Family, arguments, facts, is_a, plain
from nbkit.graph.origin import Scope, Site


def find(history: History) -> Iterator[Explanation]:
    # For each call of a model, its ops that have a training switch.
    calls: dict[Scope, list[Node]] = defaultdict(list)
    for node in history.program.nodes:
        if node.scope and node.kind is Kind.OP and node.outputs and facts(node).evaluation:
            calls[node.scope.outermost].append(node)
    last: dict[Site, Scope] = {}
    for call in calls:
        last.pop(call.site, None)
        last[call.site] = call
    judged = set()
    for call in reversed(last.values()):
        if call.module in judged:
            continue
        active = [node for node in calls[call] if _is_on(node)]
        if not call.training:
            judged.add(call.module)
            yield from filter(None, (_ignores_eval(node) for node in active))
        elif active and (score := _score(history, active[-1])) and _is_forgotten(history, call, active[0]):
            judged.add(call.module)
            yield _not_in_eval(call, active, score)


def _is_on(node: Node) -> bool:
    return node.random or (is_a(node, Family.NORM) and bool(node.writes))


def _score(history: History, node: Node) -> Node | None:
    """The op that scores the model's result, unless that result is trained on."""
    users = list(history.downstream(node.outputs))
    if any(user.kind is Kind.BACKWARD for user in users):
        return None
    results = {value for user in (node, *users) for value in user.outputs}
    for user in users:
        inside = (
            user.scope is not None and node.scope is not None and user.scope.outermost is node.scope.outermost
        )
        against = user.kind is Kind.OP and any(value not in results for value in user.tensors)
        if against and facts(user).symbol in ("==", "!=") and not inside:
            return user
        # With gradients on, a loss may be waiting for its backward pass.
        if (
            not node.ambient.grad
            and against
            and (is_a(user, Family.LOSS) or (plain(user) == "sub" and not inside))
        ):
            return user
    trains_on = any(n.kind is Kind.BACKWARD and n.site.run is node.site.run for n in history.after(node))
    decides = (user for user in users if plain(user) == "argmax" and user.scope is None)
    return None if trains_on or node.ambient.grad else next(decides, None)


def _is_forgotten(history: History, call: Scope, first: Node) -> bool:
    """The model has been trained, nobody has asked for training mode since, and its passes are not sampled."""
    model = call.module.get()
    inside = [node for node in history.program.nodes if node.scope and node.scope.outermost is call]
    weights = {
        value.memory for node in inside for value in node.inputs if value.is_weight and value.requires_grad
    }
    for node in reversed(history.before(first)):
        if node.kind is Kind.SETTING and node.args and node.args[0] is model:
            return False
        # Several passes over one input, to measure the uncertainty that dropout gives.
        again = node.site is inside[0].site and node is not inside[0]
        if again and node.inputs[:1] == inside[0].inputs[:1]:
            return False
        if not weights.isdisjoint(node.writes) and (node.kind is Kind.UPDATE or len(node.inputs) > 1):
            return True
    return False


def _not_in_eval(call: Scope, active: Sequence[Node], score: Node) -> Explanation:
    model = call.module.path
    effects = []
    if drops := next((node for node in active if node.random), None):
        effects.append(
            f"{title(drops)} drops numbers at random, so the score is worse than it should be, and differs each time."
        )
    if norm := next((node for node in active if not node.random), None):
        effects.append(f"{title(norm)} uses this batch's statistics, and learns from them.")
    return Explanation(
        f"Likely mistake: `{model}` is evaluated in training mode",
        score,
        clues=block_clues(call.site, "this switches off gradients, but not training mode")
        if not active[0].ambient.grad
        else [],
        closing=[
            " ".join(effects),
            f"Call `{model}.eval()` before this, and `{model}.train()` before training goes on.",
        ],
        mark="scored in training mode",
    )


def _ignores_eval(node: Node) -> Explanation | None:
    assert node.scope is not None
    if not node.random:
        return None
    if node.scope.training:
        # `eval()` reaches every layer that the model holds. One that it does hold was switched back on purpose.
        if node.scope.module.get() is not None and _is_held(node.scope):
            return None
        advice = (
            "`eval()` reaches only the layers that the model holds. Make this one in `__init__`, as "
            "`self.dropout = ...`."
        )
    elif node.stack and node.stack[-1].library:
        return None
    elif is_a(node, Family.DROPOUT) and not _spells_training(node):
        advice = (
            "`F.dropout` does not know the model's mode. Pass `training=self.training`, or use an "
            "`nn.Dropout` layer."
        )
    elif is_a(node, Family.ATTENTION) and (share := arguments(node).get("dropout_p")):
        advice = f"This function does not know the model's mode. Pass `dropout_p={share} if self.training else 0.0`."
    else:
        return None
    return Explanation(
        f"Likely mistake in {title(node)}: dropout stays on after `eval()`",
        node,
        closing=[
            f"`{node.scope.outermost.module.path}` is in evaluation mode, and this still drops numbers at random.",
            advice,
        ],
        mark="ignores eval()",
    )


def _is_held(scope: Scope) -> bool:
    model, layer = scope.outermost.module.get(), scope.module.get()
    return model is None or any(layer is module for module in model.modules())


def _spells_training(node: Node) -> bool:
    """Whether the call passes `training` itself. Torch fills in the default before a recorder sees it."""
    frame = node.source
    try:
        call = ast.parse(frame.text[slice(*frame.columns)] if frame.columns else "", mode="eval").body
    except SyntaxError:
        return True
    if not isinstance(call, ast.Call):
        return True
    return len(call.args) > 2 or any(keyword.arg in ("training", "train", None) for keyword in call.keywords)
