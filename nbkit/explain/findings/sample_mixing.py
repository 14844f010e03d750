"""Samples that influence one another, and positions that see their future.

The trial changes one sample and sees which predictions move. If others do, it finds the first node at
which the change left that sample. Much code mixes samples by design, as batch norm, contrastive losses
and graph networks do, so only a few kinds of node are blamed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate

from nbkit.explain.clues import constructor_clues, op_clues
from nbkit.explain.explanation import Clue, Explanation, row_of
from nbkit.explain.findings import masks
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Probe, Unchecked
from nbkit.explain.history import History, is_from_outside, title
from nbkit.graph.node import Kind, Node, Value, shape_text
from nbkit.graph.ops import Family, arguments, is_a
from nbkit.observe.trace import Trace
from nbkit.source.files import notebook

_SOURCES = 3
_SUSPECTS = Family.RESHAPE | Family.RECURRENT | Family.ATTENTION | Family.SOFTMAX


class _Change(NamedTuple):
    """One slice of an input, replaced by its neighbour."""

    source: Value
    dim: int
    at: int
    count: int


def find(inquiry: Inquiry) -> Iterator[Explanation]:
    if (prediction := _last_prediction(inquiry)) is None:
        raise Unchecked("no model has been called")
    # With none of the ops that can be blamed, a trial has nothing to find.
    behind = map(inquiry.maker, inquiry.upstream([prediction]))
    if any(node is not None and is_a(node, _SUSPECTS) for node in behind):
        experiment = _Experiment(inquiry, inquiry.probe(prediction), prediction)
        if explanation := experiment.across_samples() or experiment.across_time():
            yield explanation


def _last_prediction(history: History) -> Value | None:
    """What the last loss function was given or, failing that, what the last layer made."""
    nodes = history.program.nodes
    backward = next((node for node in reversed(nodes) if node.kind is Kind.BACKWARD and node.inputs), None)
    if backward is not None:
        makers = filter(
            None, map(history.maker, history.upstream(backward.inputs[:1], lambda v: v.requires_grad))
        )
        nodes = tuple(sorted(set(makers), key=history.order.__getitem__))
    for node in reversed(nodes):
        if node.kind is not Kind.OP or node.error or not node.outputs:
            continue
        if is_a(node, Family.LOSS) and history.maker(node.inputs[0]):
            return node.inputs[0]
        result = node.outputs[0]
        if (
            result.shape
            and not result.is_weight
            and {value.is_weight for value in node.inputs} == {True, False}
        ):
            return result
    return None


class _Experiment:
    def __init__(self, inquiry: Inquiry, probe: Probe, prediction: Value) -> None:
        self.inquiry, self.probe, self.prediction = inquiry, probe, prediction
        self._plain = probe.values([prediction])
        if (tensor := self._plain.tensor(prediction)) is None:
            raise Unchecked("the model's results are too large to keep")
        self.shape = tensor.shape
        data = {
            v: t for v, t in probe.given.items() if not v.is_weight and t.dim() and t.layout is torch.strided
        }
        varied = [
            value
            for value, tensor in data.items()
            if tensor.numel() and (tensor != tensor.flatten()[0]).any()
        ]
        self.sources = sorted(varied, key=lambda value: -data[value].numel())[:_SOURCES]

    def across_samples(self) -> Explanation | None:
        """The samples are along the first or the second dimension. If either stays apart, all is well."""
        changes = []
        for source in self.sources:
            shape = self.probe.given[source].shape
            dims = (0,) if self._is_batch_first(source) else (0, 1)
            changes += [
                _Change(source, d, (shape[d] - 1) // 2, shape[d]) for d in dims if self._may_count(shape, d)
            ]
        spread = []
        for change in changes:
            # A scrambled sample can miss the prediction altogether, and then another one takes its place.
            for tried in (change, change._replace(at=change.count - 1)):
                if (moved := self._moves(tried)) is not None:
                    if _stays(moved, tried):
                        return None
                    spread.append((tried, moved))
                    break
        # Every dimension that could be the samples' must lead to something that can be blamed.
        likeliest = [(change, moved) for change, moved in spread if change.count == self.shape[0]] or spread
        explanations = [self._blame(change, moved) for change, moved in likeliest]
        return explanations[0] if explanations and all(explanations) else None

    def _may_count(self, shape: torch.Size, dim: int) -> bool:
        return dim < len(shape) and shape[dim] > 1 and any(size % shape[dim] == 0 for size in self.shape[:2])

    def _is_batch_first(self, source: Value) -> bool:
        """Whether it is known to be: it was picked by a tensor of indices, or a loader stacked it."""
        if (node := self.inquiry.maker(source)) is not None:
            index = arguments(node).get("index") if is_a(node, Family.INDEX) else None
            return isinstance(index, Value) and len(index.shape) == 1
        loaders = [item for item in list(notebook.variables.values()) if issubclass(type(item), DataLoader)]
        sizes = {loader.batch_size for loader in loaders if loader.collate_fn is default_collate}
        batches = [
            value for value in self.inquiry.program.producer if value.site is source.site and value.live
        ]
        alike = [value for value in batches if value.shape[1:] == source.shape[1:]]
        return (
            is_from_outside(source)
            and sizes.isdisjoint(source.shape[1:2])
            and any(v.shape[0] in sizes for v in alike)
        )

    def across_time(self) -> Explanation | None:
        """Under a causal mask, a change to the last position must leave the others alone."""
        length = masks.causal_length(self.inquiry, self.probe.nodes)
        for source in self.sources[:1] if length else ():
            shape = self.probe.given[source].shape
            dims = [dim for dim in (1, 0) if self._may_count(shape, dim) and shape[dim] == length]
            change = _Change(source, dims[0], shape[dims[0]] - 1, shape[dims[0]]) if dims else None
            if change is None or (moved := self._moves(change)) is None or _stays(moved, change):
                continue
            node = self._where_it_leaves(change)
            if is_a(node, Family.SOFTMAX):
                advice = "The weights of one position must add up to 1: use `dim=-1`."
            elif self._scrambles(node, change):
                advice = _use_transpose(node)
            else:
                continue
            evidence = (
                f"In a trial, changing only the last position of {self.inquiry.code(source)} changed the "
                "predictions at earlier ones."
            )
            return self._explanation(
                node, "positions can see their future, in spite of the mask", [], evidence, advice
            )
        return None

    def _changed(self, change: _Change, only: Collection[Value] | None) -> Trace:
        original = self.probe.given[change.source].detach()
        slices = original.unbind(change.dim)
        others = (*slices[change.at + 1 :], *slices[: change.at])
        other = next((one for one in others if not torch.equal(one, slices[change.at])), others[0])
        tensor = original.clone()
        tensor.select(change.dim, change.at).copy_(other)
        return self.probe.values(only, {change.source: tensor})

    def _moves(self, change: _Change) -> torch.Tensor | None:
        return _moved(self.prediction, self._plain, self._changed(change, [self.prediction]))

    def _where_it_leaves(self, change: _Change) -> Node:
        """Back from the prediction, for as long as the change is outside its own slice."""
        plain, changed = self.probe.values(), self._changed(change, None)
        made = {value: node for node in self.probe.nodes for value in node.outputs}

        def has_left(value: Value) -> bool:
            if value in made and value.dtype is not None and plain.tensor(value) is None:
                raise Unchecked("the model's results are too large to keep")
            moved = _moved(value, plain, changed) if value in made else None
            return moved is not None and not _stays(moved, change)

        node = made[self.prediction]
        while (earlier := next(filter(has_left, node.tensors), None)) is not None:
            node = made[earlier]
        # A view can scramble the samples into what looks like another layout of them.
        feeding = made.get(node.inputs[0])
        return feeding if feeding is not None and _swaps_sizes(feeding) else node

    def _scrambles(self, node: Node, change: _Change) -> bool:
        """A reshape whose result has a dimension that is meant for the slices, which lie elsewhere."""
        return is_a(node, Family.RESHAPE) and change.count in (node.shape or ())

    def _blame(self, change: _Change, moved: torch.Tensor) -> Explanation | None:
        node, history = self._where_it_leaves(change), self.inquiry
        rows = moved.reshape(len(moved), -1).any(dim=1)
        evidence = (
            f"In a trial, changing only sample {change.at} of {history.code(change.source)} changed "
            f"{int(rows.sum())} of the {len(rows)} rows of the prediction. Each sample should decide only its own."
        )
        clues: list[Clue] = []
        batch_first = _batch_first(node)
        if self._scrambles(node, change):
            advice = _use_transpose(node)
        elif batch_first is not None and len(node.inputs[0].shape) == 3 and 1 not in node.inputs[0].shape[:2]:
            layout = "(batch, time, features)" if batch_first else "(time, batch, features)"
            clues = constructor_clues(node, f"this layer reads its input as {layout}")
            advice = (
                "It takes the samples for the steps of one sequence. Build it with "
                f"`batch_first={not batch_first}`."
            )
        elif is_a(node, Family.SOFTMAX) and node.shape == tuple(self.shape) and change.count == self.shape[0]:
            clues = op_clues(node, f"this {node.op} runs across the samples")
            advice = "It should run across the classes of each sample: use `dim=-1`."
        else:
            return None
        return self._explanation(
            node, "the samples of a batch influence one another", clues, evidence, advice
        )

    def _explanation(
        self, node: Node, problem: str, clues: list[Clue], evidence: str, advice: str
    ) -> Explanation:
        # The probe may have a changed copy of a node.
        node = self.inquiry.program.producer[node.outputs[0]]
        rows = [row_of(self.inquiry, node.inputs[0])]
        mark = "sees the future" if "future" in problem else "mixes the samples"
        return Explanation(
            f"Likely mistake in {title(node)}: {problem}", node, rows, clues, [evidence, advice], mark=mark
        )


def _batch_first(node: Node) -> bool | None:
    """None for an op that has no such option."""
    if is_a(node, Family.RECURRENT):
        return arguments(node).get("batch_first")
    layer = node.scope.module.get() if node.scope and is_a(node, Family.ATTENTION) else None
    return layer.batch_first if isinstance(layer, torch.nn.MultiheadAttention) else None


def _swaps_sizes(node: Node) -> bool:
    if not is_a(node, Family.RESHAPE):
        return False
    before, after = ([str(size) for size in v.shape if size != 1] for v in (node.inputs[0], node.outputs[0]))
    return before != after and sorted(before) == sorted(after)


def _use_transpose(node: Node) -> str:
    before, after = node.inputs[0].shape, node.outputs[0].shape
    how = "Put the dimensions in order with `.transpose` or `.permute`, and reshape only to split or join neighbours."
    if _swaps_sizes(node) and len(before) == len(after) == len(set(before)):
        how = f"Use `.permute{shape_text(tuple(before.index(size) for size in after))}`."
    return (
        f"`{node.op}` from {shape_text(before)} to {shape_text(after)} moves no number: it only cuts the "
        f"same row of numbers anew. {how}"
    )


def _moved(value: Value, plain: Trace, changed: Trace) -> torch.Tensor | None:
    """Which elements differ by more than rounding. None if none does."""
    before, after = plain.tensor(value), changed.tensor(value)
    if before is None or after is None or before.shape != after.shape or not before.dim():
        return None
    moved = ~torch.isclose(after, before, rtol=1e-5, atol=1e-6, equal_nan=True)
    return moved if moved.any() else None


def _stays(moved: torch.Tensor, change: _Change) -> bool:
    """Whether all that moved belongs to the changed slice, along a dimension that may have merged others.

    >>> rows = torch.tensor([False, False, True, True, False, False])
    >>> _stays(rows, _Change(None, 0, 1, 3)), _stays(rows, _Change(None, 0, 2, 3))
    (True, False)
    """
    for dim, size in enumerate(moved.shape):
        if size % change.count == 0:
            places = moved.movedim(dim, 0).reshape(size, -1).any(dim=1).nonzero()
            others = size // change.count
            strides = [stride for stride in range(1, others + 1) if others % stride == 0]
            if any((places // stride % change.count == change.at).all() for stride in strides):
                return True
    return False
