"""Likely mistakes that raise nothing. A false alarm costs more than a miss, so each check is narrow."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.explain.explanation import Explanation, wrap
from nbkit.explain.findings import (
    batches,
    loop_order,
    loss_curve,
    loss_inputs,
    masks,
    sample_mixing,
    train_and_eval,
    untrained_weights,
)
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Unchecked
from nbkit.explain.history import History
from nbkit.graph.node import Node
from nbkit.graph.ops import Family, is_a

_DELIBERATE = re.compile(r"#\s*nbkit:\s*ok\b")
_HOW_TO_MARK = "If it is deliberate, end one of the lines above with `# nbkit: ok`."
_NEVER_CHECKED = (
    "whether the data and the labels are right, and how the model does on data that it has not seen"
)
_SWITCHED = Family.DROPOUT | Family.NORM | Family.ATTENTION | Family.RECURRENT


class Check(NamedTuple):
    about: str
    find: Callable[[Inquiry], Iterable[Explanation]]
    # Whether it reads only the nodes, and so is quick enough for every picture.
    quick: bool = False
    # Whether it finds symptoms, which are not worth telling once a cause in that cell has been.
    symptoms: bool = False
    # With none of these ops there is nothing to look at, and an all-clear leaves the check out.
    needs: Family | None = None


# Causes come before the symptoms that they bring on.
CHECKS = (
    Check("what the losses are given", loss_inputs.find, quick=True),
    Check("how gradients are cleared and used", loop_order.find, quick=True),
    Check("that every weight is trained", untrained_weights.find, quick=True),
    Check("that inputs and targets are shuffled together", batches.find, needs=Family.INDEX),
    Check("attention masks", masks.find, needs=Family.ATTENTION | Family.SOFTMAX),
    Check("that samples stay apart", sample_mixing.find),
    Check("the course of the loss, gradients and updates", loss_curve.find, symptoms=True),
    Check("dropout and batch norm in evaluation", train_and_eval.find, quick=True, needs=_SWITCHED),
)


@dataclass
class Findings:
    explanations: list[Explanation] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    # What was not, each with its reason.
    unchecked: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def all_clear(self) -> list[str]:
        """The lines that say what was checked, and what was not."""
        paragraphs = [
            *self.remarks,
            f"Checked: {'; '.join(['failures and NaNs', *self.checked])}.",
            f"Not checked: {'; '.join([*self.unchecked, _NEVER_CHECKED])}.",
        ]
        return [line for paragraph in paragraphs for line in wrap(paragraph)]


def find(inquiry: Inquiry, checks: Iterable[Check] = CHECKS) -> Findings:
    found = Findings(remarks=inquiry.remarks)
    ops = {node.op: node for node in inquiry.program.nodes}.values()
    for check in checks:
        if check.needs and not any(is_a(node, check.needs) for node in ops):
            continue
        try:
            for explanation in check.find(inquiry):
                runs = {told.node.site.run for told in found.explanations if told.node}
                if check.symptoms and explanation.node and explanation.node.site.run in runs:
                    continue
                if not _is_marked(explanation) and not any(
                    _covers(told, explanation) for told in found.explanations
                ):
                    explanation.closing = [*explanation.closing, _HOW_TO_MARK]
                    found.explanations.append(explanation)
        except Unchecked as reason:
            found.unchecked.append(f"{check.about}, because {reason}")
        except Exception as bug:
            # One check that meets what it did not foresee must not cost the user the others.
            warnings.warn(f"nbkit could not check {check.about}: {bug!r}", stacklevel=1)
            found.unchecked.append(f"{check.about}, because that check failed")
        else:
            found.checked.append(check.about)
    return found


def _covers(told: Explanation, explanation: Explanation) -> bool:
    """Whether an earlier explanation has already traced its trouble to the node of this one."""
    return explanation.node is not None and any(
        clue.site is explanation.node.site for clue in told.clues if clue.obvious
    )


def _is_marked(explanation: Explanation) -> bool:
    frames = [
        *(explanation.node.stack if explanation.node else ()),
        *(clue.site.source for clue in explanation.clues),
    ]
    frames += [row.site.source for row in explanation.rows if row.site]
    return any(_DELIBERATE.search(frame.text) for frame in frames)


def marks(history: History) -> Mapping[Node, str]:
    """A short label for each node that looks like a mistake."""
    explanations = find(
        Inquiry(history.program, history.trace), [check for check in CHECKS if check.quick]
    ).explanations
    labels = {
        (explanation.node.site, explanation.node.op): explanation.mark
        for explanation in explanations
        if explanation.node
    }
    return {
        node: labels[node.site, node.op] for node in history.program.nodes if (node.site, node.op) in labels
    }
