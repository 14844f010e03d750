"""Failures that no running node raised: any other line of a cell, and a node that failed before it was saved."""

from __future__ import annotations

import builtins
import contextlib
import re
from collections.abc import Callable

import torch

from nbkit.explain import tracebacks
from nbkit.explain.failures.failure import explain_failure
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Unchecked
from nbkit.explain.history import History
from nbkit.explain.nans import stories as nans
from nbkit.explain.nans.births import trouble_of
from nbkit.explain.origins import summary
from nbkit.explain.report import Report, report_of
from nbkit.explain.story import Clue, Story, row_of
from nbkit.explain.unrecorded import assignment_clues
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Run, Site
from nbkit.observe.evidence import readable
from nbkit.observe.trace import Failure

_NAMES = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_HEADLINE = 140


def explain_exception(
    error: BaseException, run: Run, history: History, known: Callable[[object], Value | None]
) -> Report | None:
    """A failed assert, a loader's error, a library's check. None if no line of the user's is involved."""
    frames = tracebacks.frames_of(error)
    own = [entry for entry in tracebacks.entries(error) if tracebacks.is_users(tracebacks.frame_of(entry))]
    if not own:
        return None
    site, space = Site(tuple(frames), run), own[-1].tb_frame
    variables = {**space.f_globals, **space.f_locals}
    items = {name: variables[name] for name in _NAMES.findall(site.source.text) if name in variables}
    values = [history.program.own(value) for item in items.values() if (value := known(item))]
    node = Node("raise", None, tuple(values), {}, None, site)
    said = str(error).strip()
    node.error = f"{type(error).__name__}: {said}"
    headline = f"{type(error).__name__} at {site.source}"
    if "\n" not in said and 0 < len(said) < _HEADLINE:
        headline, said = f"{headline}: {said}", ""
    clues, advice = _of_loader(error, items, site)
    if not advice:
        clues, advice = _of_nan(error, history, values, known)
    rows = [row_of(history, value, _held(history, value)) for value in dict.fromkeys(values)]
    story = Story(headline, node, rows, clues, [advice], said, speaker="It said")
    whole = History(history.program.but(nodes=(*history.program.nodes, node)), history.trace)
    return report_of(story, whole, stopped=True)


def _held(history: History, value: Value) -> str:
    tensor = history.trace.tensor(value)
    return summary(tensor) if tensor is not None and readable(tensor) else ""


def _of_loader(error: BaseException, items: dict[str, object], site: Site) -> tuple[list[Clue], str]:
    loaders = [name for name, item in items.items() if issubclass(type(item), torch.utils.data.DataLoader)]
    clues = [clue for name in loaders for clue in assignment_clues(name, site, f"`{name}` is made here")]
    collate = torch.utils.data.default_collate.__code__.co_filename
    # A worker's traceback arrives as text.
    if collate in str(error) or any(
        e.tb_frame.f_code.co_filename == collate for e in tracebacks.entries(error)
    ):
        return clues, (
            "A loader stacks the samples of a batch into one tensor, so they must all be tensors or numbers "
            "of one shape. Resize them, or pad sequences with "
            "`collate_fn=lambda batch: nn.utils.rnn.pad_sequence(batch, batch_first=True)`."
        )
    return clues, ""


def _of_nan(
    error: BaseException, history: History, values: list[Value], known: Callable[[object], Value | None]
) -> tuple[list[Clue], str]:
    """A check that met a NaN, as a distribution's does."""
    *_, last = tracebacks.entries(error)
    inner = [] if last.tb_frame.f_code.co_name == "<module>" else list(last.tb_frame.f_locals.values())
    for value in (*values, *(history.program.own(v) for item in inner if (v := known(item)))):
        if trouble_of(history, value).nans and (story := nans.of_value(history, value)) and story.node:
            return [Clue(story.node.site, story.headline), *story.clues], story.closing[-1]
    return [], ""


def recorded_failure(inquiry: Inquiry) -> Report | None:
    """The last failure among a graph's nodes that its code did not catch."""
    nodes = inquiry.program.nodes
    caught = {node.site for node in nodes if node.guard is not None and node.guard.what == "failure"}
    node = next((node for node in reversed(nodes) if node.error and node.site not in caught), None)
    if node is None or node.error is None:
        return None
    kind, _, said = node.error.partition(": ")
    base = getattr(builtins, kind, None)
    is_plain = base in (TypeError, AttributeError, IndexError, ValueError)
    error = type(kind, (base if is_plain else RuntimeError,), {})(said)  # type: ignore[arg-type]
    operands = {}
    # The contents say which index was out of range. A backward pass is explained from the nodes alone.
    if node.kind is not Kind.BACKWARD:
        with contextlib.suppress(Unchecked):
            operands = dict(zip(node.tensors, inquiry.contents(*node.tensors)))
    mode = "graph mode" if node.deferred else "immediate mode"
    return explain_failure(Failure(inquiry.program, inquiry.trace, node, error, mode, operands))
