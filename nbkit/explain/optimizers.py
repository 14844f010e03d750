"""The lines that set up an update: its optimizer, its learning rate and its scheduler."""

from __future__ import annotations

from itertools import islice

from torch.optim.lr_scheduler import LRScheduler

from nbkit.explain.clues import assignment_clues, key_clues, number_clues
from nbkit.explain.explanation import Clue
from nbkit.explain.history import History
from nbkit.graph.node import Kind, Node
from nbkit.graph.origin import Site
from nbkit.graph.structure import leaves
from nbkit.observe.monitor import optimizer_of
from nbkit.source.constructors import made_at
from nbkit.source.files import notebook

_NEARBY = 12


def is_step(node: Node) -> bool:
    return optimizer_of(node) is not None


def sets_gradient(node: Node) -> bool:
    """`p.grad = tensor`, and not `p.grad = None`."""
    return node.op == "set_grad" and len(node.inputs) > 1


def setting_of(update: Node, name: str) -> float:
    """An option of the optimizer, such as `momentum`. It is 0 where there is no such option."""
    optimizer = optimizer_of(update)
    found = [group.get(name) for group in optimizer.param_groups] if optimizer else []
    return max((number for number in found if isinstance(number, (int, float))), default=0.0)


def optimizer_clues(step: Node, note: str) -> list[Clue]:
    """The line that made the optimizer."""
    optimizer = optimizer_of(step)
    if optimizer is None or (site := made_at.get(optimizer)) is None:
        return []
    # A helper makes it from what its caller passes.
    own = [at for at, frame in enumerate(site.frames) if not frame.library]
    callers = [Site(site.frames[: at + 1], site.run) for at in own[-2:-1]]
    return [Clue(site, note), *(Clue(caller, "that is called from here", obvious=True) for caller in callers)]


def rate_clues(history: History, update: Node) -> list[Clue]:
    """Where the learning rate was chosen: for an optimizer, or in `w -= rate * w.grad`."""
    if (optimizer := optimizer_of(update)) is not None:
        rate = optimizer.defaults.get("lr")
        made = optimizer_clues(update, f"the learning rate is {rate}")
        return [*made, *(clue for line in made[:1] for clue in number_clues(rate, line.site))]
    nodes = [update, *filter(None, map(history.maker, islice(history.upstream(update.inputs), _NEARBY)))]
    same_line = [node for node in nodes if node.source.line == update.source.line]
    rates = [abs(number) for node in same_line for number in leaves((node.args, node.kwargs), float)]
    return number_clues(rates[0], update.site) if rates else []


def rate_changes(history: History, update: Node) -> list[Clue]:
    """The lines that change the learning rate: the `step()` of a scheduler and its making, or an assignment."""
    optimizer = optimizer_of(update)

    def steers_it(item: object) -> bool:
        return issubclass(type(item), LRScheduler) and vars(item).get("optimizer") is optimizer

    name = next((name for name, item in list(notebook.variables.items()) if steers_it(item)), None)
    steps = [n for n in history.program.nodes if n.kind is Kind.UPDATE and any(map(steers_it, n.args[:1]))]
    return [
        *(Clue(step.site, "this changes the learning rate") for step in steps[-1:]),
        *assignment_clues(name, update.site, "this is the schedule of the learning rate"),
        *key_clues("lr", update.site, "this sets the learning rate"),
    ]
