"""Training and evaluation: the `training` flags that a program relies on, and `for_eval`."""

from __future__ import annotations

from collections.abc import Iterable

from nbkit.graph.depend import dependencies
from nbkit.graph.errors import Refusal
from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.ops import arguments, facts, with_arguments
from nbkit.graph.origin import Scope
from nbkit.graph.program import Program


def required_flags(nodes: Iterable[Node]) -> tuple[Scope, ...]:
    """The module calls whose flag no earlier `train()` or `eval()` node had set."""
    required = []
    seen: set[Scope] = set()
    switched: set[int] = set()
    for node in nodes:
        if node.kind is Kind.SETTING and node.op in ("train", "eval"):
            switched.update(id(module) for module in node.args[0].modules())
        elif node.op == "set_training":
            switched.add(id(node.args[0]))
        for scope in node.scope.outward() if node.scope else ():
            if scope in seen:
                break
            seen.add(scope)
            if id(scope.module.get()) not in switched:
                required.append(scope)
    return tuple(required)


def for_eval(program: Program) -> Program:
    """The forward nodes alone, with dropout and batch norm as in evaluation."""
    nodes = []
    gradients: set[Value] = set()
    for node in program.nodes:
        trains = node.kind is Kind.UPDATE or node.op in ("backward", "train", "eval", "set_training", "grad")
        # An update by hand writes state; a module's own writes to its buffers are part of its forward.
        by_hand = node.scope is None and any(m in program.state for m in node.writes) and not _has_flag(node)
        if (
            trains
            or by_hand
            or any(memory <= HOOKS for memory in node.writes)
            or (node.guard is not None and node.guard.what == "gradient")
            or not gradients.isdisjoint(node.inputs)
        ):
            gradients.update(node.outputs)
        elif not _counts_batches(node):
            nodes.append(_evaluating(node))
    branches = {scope.module: scope for n in nodes if n.scope for scope in n.scope.outward() if scope.branch}
    for scope in branches.values():
        assert scope.branch is not None
        raise Refusal(
            f"`for_eval()` cannot tell what `{scope.module.path}` does in evaluation, because its code "
            f"branched on `training` at\n  {scope.branch.frames[-1]}: {scope.branch.frames[-1].text.strip()}\n"
            f"called from {scope.site.quote()}\nCall `eval()` on the model and record it again."
        )
    if whole := next((node for node in nodes if node.opaque and (node.random or node.writes)), None):
        raise Refusal(
            f"`for_eval()` cannot see inside the call at {whole.site.quote()}\n"
            "Call `eval()` on the model and record it again."
        )
    if program.targets:
        if missing := gradients.intersection(program.targets):
            raise Refusal(f"`for_eval()` has no backward pass, and `{missing.pop().name}` needs one.")
        nodes = dependencies(nodes, roots=set(nodes) - program.silent)
    return program.keeping(nodes, flags=())


def _has_flag(node: Node) -> bool:
    return bool(facts(node).evaluation) or "running_mean" in arguments(node)


def _counts_batches(node: Node) -> bool:
    """Batch norm counts its training batches, and reads the count where it has no momentum."""
    return any((value.name or "").endswith("num_batches_tracked") for value in node.inputs[:1])


def _evaluating(node: Node) -> Node:
    op, given = facts(node), arguments(node)
    has_statistics = given.get("running_mean") is not None
    # Nobody has said what another library's flag means, and some norms have none to switch.
    if (not op.known and (op.evaluation or node.random)) or (
        has_statistics and node.writes and not op.evaluation
    ):
        raise Refusal(
            f"`for_eval()` cannot tell what `{node.op}` does in evaluation, at {node.site.quote()}\n"
            "Call `eval()` on the model and record it again."
        )
    if not op.evaluation:
        return node
    if has_statistics:
        return with_arguments(node, **op.evaluation).copy(writes=())
    # With no running statistics, a norm uses those of the batch in evaluation too.
    return node if "momentum" in given else with_arguments(node, **op.evaluation).copy(random=False)
