"""A model that gives every sample the same answer, and the op at which the samples stop differing."""

from __future__ import annotations

import torch

from nbkit.explain.clues import made_here, op_clues
from nbkit.explain.explanation import Cause, Clue
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.training import Training
from nbkit.explain.history import title
from nbkit.explain.numbers import summary
from nbkit.graph.node import Value

_ROWS = 4
_SAME = 1e-5


def same_output(inquiry: Inquiry, training: Training) -> Cause | None:
    history, criterion = training.history, training.criterion
    if criterion is None or criterion.target is None:
        return None
    prediction, targets = history.trace.tensor(criterion.prediction), history.trace.tensor(criterion.target)
    if not _is_same(prediction) or targets is None or _is_same(targets):
        return None
    trace, value = inquiry.trial_of(training), criterion.prediction

    def held(value: Value) -> torch.Tensor | None:
        tensor = trace.tensor(value)
        return history.trace.tensor(value) if tensor is None else tensor

    while node := history.maker(value):
        batches = [v for v in node.tensors if not v.is_weight and v.shape[:1] == value.shape[:1]]
        if not batches or not all(_is_same(held(batch)) for batch in batches):
            break
        value = batches[0]
    tensor = held(value)
    # A fit of one number to all the samples has no input to look at.
    if tensor is None or (node is not None and not batches and value.requires_grad):
        return None
    fact = "The model gives every sample of the last batch the same answer."
    if node is None or not batches:
        clues = [Clue(clue.site, clue.note) for clue in made_here(history, value, f"is {summary(tensor)}")]
        return Cause(
            clues, f"{fact} Its input is the same for all of them: look at how the data is prepared."
        )
    clues = op_clues(
        node, f"the samples differ before this {node.op}, and not after it: its result is {summary(tensor)}"
    )
    if not tensor.any() and any(value.is_weight for value in node.tensors):
        # A penalty may have set the weights to zero, and rightly.
        return None
    if weight := next((v for v in node.tensors if v.is_weight and len(v.shape) > 1), None):
        advice = (
            "The weights are so small that the signal dies out. Start them with `nn.init.kaiming_normal_`."
        )
        return Cause([*training.initialised(weight), *clues[:1]], f"{fact} {advice}")
    return Cause(clues, f"{fact} {title(node)} throws away what tells them apart: change it, or remove it.")


def _is_same(tensor: torch.Tensor | None) -> bool:
    if tensor is None or not tensor.dim() or len(tensor) < _ROWS or not tensor.numel():
        return False
    rows = tensor.detach().double()
    return bool((rows - rows[0]).abs().max() < _SAME * max(rows.abs().max().item(), 1.0))
