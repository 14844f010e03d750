"""Exceptions that no torch op raised: a failed assert, a loader's error, a library's own check."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from nbkit.explain import tracebacks
from nbkit.explain.clues import assignment_clues
from nbkit.explain.explanation import Clue, Explanation, row_of
from nbkit.explain.history import History
from nbkit.explain.missing_gradients import missing_gradient
from nbkit.explain.nans import explanations as nans
from nbkit.explain.nans.births import trouble_of
from nbkit.explain.numbers import summary
from nbkit.explain.report import Report, report_of
from nbkit.graph.node import Node, Value
from nbkit.graph.origin import Run, Site
from nbkit.observe.evidence import readable
from nbkit.observe.trace import Recorded

_NAMES = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_GRADIENTS = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\.grad\b")
_COLOURS = re.compile("\x1b\\[[0-9;]*m")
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
    said = _COLOURS.sub("", str(error)).strip()
    node.error = f"{type(error).__name__}: {said}"
    headline = f"{type(error).__name__} at {site.source}"
    if "\n" not in said and 0 < len(said) < _HEADLINE:
        headline, said = f"{headline}: {said}", ""
    clues, advice = _of_loader(error, items, site)
    if not advice:
        clues, advice = _of_missing_gradient(history, site, items, known)
    if not advice:
        clues, advice = _of_nan(error, history, values, known)
    rows = [row_of(history, value, _held(history, value)) for value in dict.fromkeys(values)]
    explanation = Explanation(headline, node, rows, clues, [advice], said, speaker="It said")
    whole = History(history.program.but(nodes=(*history.program.nodes, node)), history.trace)
    return report_of(explanation, whole, stopped=True)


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


def _of_missing_gradient(
    history: History, site: Site, items: dict[str, object], known: Callable[[object], Value | None]
) -> tuple[list[Clue], str]:
    """Python's own error at `w -= rate * w.grad`, where that gradient is None."""
    for name in _GRADIENTS.findall(site.source.text):
        value = known(items.get(name))
        if value is not None and Recorded().own_gradient(value) is None:
            found = missing_gradient(history, history.program.own(value))
            here = [Clue(found.node.site, "this is why it has no gradient")] if found.node else []
            return [*here, *found.clues], f"{found.headline}. {found.closing[-1]}"
    return [], ""


def _of_nan(
    error: BaseException, history: History, values: list[Value], known: Callable[[object], Value | None]
) -> tuple[list[Clue], str]:
    """A check that met a NaN, as a distribution's does."""
    *_, last = tracebacks.entries(error)
    inner = [] if last.tb_frame.f_code.co_name == "<module>" else list(last.tb_frame.f_locals.values())
    for value in (*values, *(history.program.own(v) for item in inner if (v := known(item)))):
        if (
            trouble_of(history, value).nans
            and (explanation := nans.of_value(history, value))
            and explanation.node
        ):
            return [
                Clue(explanation.node.site, explanation.headline),
                *explanation.clues,
            ], explanation.closing[-1]
    return [], ""
