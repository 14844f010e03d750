"""Dropout and batch norm in the wrong mode: on in an evaluation, or off in a training."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbkit.explain.clues import block_clues, call_at, constructor_clues
from nbkit.explain.explanation import Clue, Explanation, mistake, mistake_in
from nbkit.explain.history import History, is_held, title
from nbkit.explain.optimizers import is_step
from nbkit.graph.depend import is_view
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, arguments, facts, is_a, plain
from nbkit.graph.origin import Scope, Site


def find(history: History) -> Iterator[Explanation]:
    # For each call of a model, its ops.
    calls: dict[Scope, list[Node]] = defaultdict(list)
    for node in history.program.nodes:
        if node.scope and node.kind is Kind.OP and node.outputs:
            calls[node.scope.outermost].append(node)
    last: dict[Site, Scope] = {}
    for call in calls:
        last.pop(call.site, None)
        last[call.site] = call
    yield from filter(
        None, (_left_in_eval(history, calls, call) for call in last.values() if not call.training)
    )
    yield from filter(None, [_outside_a_model(history)])
    judged = set()
    for call in reversed(last.values()):
        if call.module in judged:
            continue
        active = [node for node in calls[call] if _is_on(node)]
        if not call.training:
            judged.add(call.module)
            yield from filter(None, (_ignores_eval(history, node) for node in active))
        elif active and active[0].ambient.grad and _trains(history, calls, call.site):
            # The last pass of a loop that stopped early has no backward pass either.
            continue
        elif active and (score := _score(history, active[-1])) and _is_forgotten(history, call, active[0]):
            judged.add(call.module)
            yield _not_in_eval(call, active, score)


def _trains(history: History, calls: dict[Scope, list[Node]], site: Site) -> bool:
    first = next(nodes for call, nodes in calls.items() if call.site is site)
    return any(user.kind is Kind.BACKWARD for user in history.downstream(first[-1].outputs))


def _outside_a_model(history: History) -> Explanation | None:
    """`F.dropout` in a plain function, which has no `eval()`."""
    drops = (
        n for n in reversed(history.program.nodes) if n.random and n.scope is None and is_a(n, Family.DROPOUT)
    )
    node = next((node for node in drops if not node.ambient.grad), None)
    if node is None or _spells_training(node) or (score := _score(history, node)) is None:
        return None
    return mistake_in(
        node,
        "dropout stays on in an evaluation",
        "ignores eval()",
        [Clue(score.site, "the result is scored here")],
        "`F.dropout` drops numbers unless it is told not to. Pass `training=False` when you evaluate.",
    )


def _last_switch(history: History, node: Node) -> Node | None:
    """The last `train()` or `eval()` of the model that a node is in."""
    model = node.scope.outermost.module.get() if node.scope else None
    settings = (n for n in reversed(history.before(node)) if n.kind is Kind.SETTING and n.args)
    return next((setting for setting in settings if setting.args[0] is model), None)


def _is_on(node: Node) -> bool:
    works = node.random or (is_a(node, Family.NORM) and bool(node.writes))
    return works and bool(facts(node).evaluation)


def _score(history: History, node: Node) -> Node | None:
    """The op that scores the model's result, unless that result is trained on."""
    users = list(history.downstream(node.outputs))
    # A spread of results is a measure of uncertainty, which needs the noise.
    if any(user.kind is Kind.BACKWARD or (is_a(user, Family.SPREAD) and not user.scope) for user in users):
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
        waits = node.ambient.grad and any(value.tracked.ref() is not None for value in user.outputs)
        is_error = is_a(user, Family.LOSS) or (plain(user) == "sub" and not inside and not node.ambient.grad)
        if against and is_error and not waits:
            return user
    trains_on = any(n.kind is Kind.BACKWARD and n.site.run is node.site.run for n in history.after(node))
    decides = (user for user in users if plain(user) == "argmax" and user.scope is None)
    if trains_on or node.ambient.grad:
        return None
    return next(decides, None) or _only_prediction(history, node, users)


def _only_prediction(history: History, node: Node, users: list[Node]) -> Node | None:
    """The one call of a trained model in its cell. A generator, or a second call, may want the noise."""
    call = node.scope and node.scope.outermost
    nodes = history.program.nodes
    calls = {
        n.scope.outermost for n in nodes if n.scope and n.site.run is node.site.run and not n.ambient.grad
    }
    if not node.random or calls != {call} or len({n.args[0] for n in nodes if is_step(n)}) > 1:
        return None
    return next((user for user in reversed(users) if user.scope and user.scope.parent is None), node)


def _left_in_eval(history: History, calls: dict[Scope, list[Node]], call: Scope) -> Explanation | None:
    """One line that trained in training mode, and goes on after its own loop has called `eval()`."""
    before = next((c for c in calls if c.site is call.site and c.module is call.module and c.training), None)
    active = [node for node in calls[before] if _is_on(node)] if before else []
    node = calls[call][-1]
    if not active or not any(user.kind is Kind.BACKWARD for user in history.downstream(node.outputs)):
        return None
    switch = _last_switch(history, node)
    if switch is None or switch.site.loop() != call.site.loop():
        return None
    # It was switched in order to evaluate, and not in order to freeze the statistics.
    if next(c for c in calls if history.order[calls[c][0]] > history.order[switch]).site is call.site:
        return None
    name = call.module.path
    return mistake(
        f"`{name}` goes on training in evaluation mode",
        node,
        "trained after eval()",
        [Clue(switch.site, "this switches it to evaluation, and nothing switches it back")],
        f"{title(active[0])} was in training mode only until the first evaluation.",
        f"Call `{name}.train()` at the start of each epoch.",
    )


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
        again = node.site is inside[0].site and node is not inside[0] and node.inputs
        if again and _taken_as(history, node.inputs[0]) == _taken_as(history, inside[0].inputs[0]):
            return False
        if not weights.isdisjoint(node.writes) and (node.kind is Kind.UPDATE or len(node.inputs) > 1):
            return True
    return False


def _taken_as(history: History, value: Value) -> object:
    """Equal for two values that are the same slice of one tensor."""
    node = history.maker(value)
    return node.args if node and is_view(node) else value


def _not_in_eval(call: Scope, active: Sequence[Node], score: Node) -> Explanation:
    model = call.module.path
    effects = []
    if drops := next((node for node in active if node.random), None):
        effects.append(
            f"{title(drops)} drops numbers at random, so the result is worse than it should be, and differs each time."
        )
    if norm := next((node for node in active if not node.random), None):
        effects.append(f"{title(norm)} uses this batch's statistics, and learns from them.")
    note = "this switches off gradients, but not training mode"
    return mistake(
        f"`{model}` is evaluated in training mode",
        score,
        "scored in training mode",
        [] if active[0].ambient.grad else block_clues(call.site, note),
        " ".join(effects),
        f"Call `{model}.eval()` before this, and `{model}.train()` before training goes on.",
    )


def _ignores_eval(history: History, node: Node) -> Explanation | None:
    assert node.scope is not None
    if not node.random:
        return None
    if node.scope.training:
        # `eval()` reaches every layer that the model holds. One that it does hold was switched back on purpose.
        if node.scope.module.get() is not None and is_held(node.scope):
            return None
        advice = (
            "`eval()` reaches only the layers that the model holds. Make this one in `__init__`, as "
            "`self.dropout = ...`, or keep it in an `nn.ModuleList`."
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
    switch = _last_switch(history, node)
    clues = [Clue(switch.site, "this switches the model to evaluation", obvious=True)] if switch else []
    if node.scope.training:
        clues = [*constructor_clues(node, "the model does not know of this layer"), *clues]
    fact = (
        f"`{node.scope.outermost.module.path}` is in evaluation mode, and this still drops numbers at random."
    )
    return mistake_in(node, "dropout stays on after `eval()`", "ignores eval()", clues, fact, advice)


def _spells_training(node: Node) -> bool:
    """Whether the call passes `training` itself. Torch fills in the default before a recorder sees it."""
    if (call := call_at(node.source)) is None:
        return True
    return len(call.args) > 2 or any(keyword.arg in ("training", "train", None) for keyword in call.keywords)
