"""Samples that influence one another, and positions that see their future.

The trial changes one sample and sees which predictions move. If others do, it finds the first node at
which the change left that sample. Much code mixes samples by design, as batch norm, contrastive losses
and graph networks do, so only a few kinds of node are blamed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, RandomSampler, default_collate

from nbkit.explain.clues import constructor_clues, op_clues
from nbkit.explain.explanation import Clue, Explanation, mistake_in, row_of
from nbkit.explain.findings import masks, views
from nbkit.explain.findings.criterion import criterion_of
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Probe, Unchecked
from nbkit.explain.history import History, is_from_outside, title
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, arguments, is_a
from nbkit.graph.structure import leaves
from nbkit.observe.trace import Trace
from nbkit.source.files import notebook

_SOURCES = 3
_SUSPECTS = Family.RESHAPE | Family.RECURRENT | Family.ATTENTION | Family.SOFTMAX


class _Change(NamedTuple):
    """One slice of an input, replaced by its neighbour."""

    source: Value
    dim: int
    at: int
    size: int


def find(inquiry: Inquiry) -> Iterator[Explanation]:
    if (prediction := _last_prediction(inquiry)) is None:
        raise Unchecked("no model has been called")
    # With none of the ops that can be blamed, a trial has nothing to find.
    behind = list(filter(None, map(inquiry.maker, inquiry.upstream([prediction]))))
    if not any(is_a(node, _SUSPECTS) for node in behind):
        return
    scrambled = views.scrambled(inquiry, behind)
    try:
        experiment = _Experiment(inquiry, inquiry.probe(prediction), prediction)
        found = experiment.across_samples() or experiment.across_time() or scrambled
    except Unchecked:
        if (found := scrambled) is None:
            raise
    layers = [node for node in behind if _batch_first(node) is False]
    if not found and layers and _may_be_batch_first(inquiry, (layer := layers[-1]).inputs[0]):
        steps, samples, _ = layer.inputs[0].shape
        inquiry.remarks.append(
            f"{title(layer)} reads its input as {steps} steps of {samples} sequences. If it is the other way "
            "round, build it with `batch_first=True`."
        )
    if found:
        losses = [
            user for user in inquiry.users.get(prediction, ()) if user.shape == () or is_a(user, Family.LOSS)
        ]
        found.clues = [
            *found.clues,
            *(Clue(n.site, "the loss is given that prediction", True) for n in losses[:1]),
        ]
        yield found


def _last_prediction(history: History) -> Value | None:
    """What the last loss function was given or, failing that, what the last layer made."""
    nodes = history.program.nodes
    backward = next((node for node in reversed(nodes) if node.kind is Kind.BACKWARD and node.inputs), None)
    if backward is not None:
        if (criterion := criterion_of(history, backward.inputs[0])) and history.maker(criterion.prediction):
            return criterion.prediction
        makers = filter(
            None, map(history.maker, history.upstream(backward.inputs[:1], lambda v: v.requires_grad))
        )
        nodes = tuple(sorted(set(makers), key=history.order.__getitem__))
    for node in reversed(nodes):
        if node.kind is not Kind.OP or node.error or not node.outputs:
            continue
        if is_a(node, Family.LOSS) and (maker := history.maker(node.inputs[0])):
            # A loss that is added up over `output[i]` is about all of the output.
            by_row = is_a(maker, Family.INDEX) and isinstance(arguments(maker).get("index"), int)
            return maker.inputs[0] if by_row and history.maker(maker.inputs[0]) else node.inputs[0]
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
            if tensor.numel() and (tensor != tensor.flatten()[0]).any() and not masks.is_causal_mask(tensor)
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
            for tried in (change, change._replace(at=change.size - 1)):
                if (moved := self._moves(tried)) is not None:
                    if _stays(moved, tried):
                        return None
                    spread.append((tried, moved))
                    break
        # Every dimension that could be the samples' must lead to something that can be blamed.
        likeliest = [(change, moved) for change, moved in spread if change.size == self.shape[0]] or spread
        leaving = [(self._where_it_leaves(change), change, moved) for change, moved in likeliest]
        # `[:, -1]` shows that this dimension is not the samples'.
        explanations = [self._blame(*found) for found in leaving if not _picks_one(found[0])]
        return explanations[0] if explanations and all(explanations) else None

    def _may_count(self, shape: torch.Size, dim: int) -> bool:
        return dim < len(shape) and shape[dim] > 1 and any(size % shape[dim] == 0 for size in self.shape[:2])

    def _is_batch_first(self, source: Value) -> bool:
        """Whether it is known to be: it was picked by a tensor of indices, or a loader stacked it."""
        if self._has_time_second(source):
            return True
        if (node := self.inquiry.maker(source)) is not None:
            index = arguments(node).get("index") if is_a(node, Family.INDEX) else None
            return isinstance(index, Value) and len(index.shape) == 1
        sizes = {loader.batch_size for loader in _loaders() if loader.collate_fn is default_collate}
        batches = [
            value for value in self.inquiry.program.producer if value.site is source.site and value.live
        ]
        alike = [value for value in batches if value.shape[1:] == source.shape[1:]]
        return (
            is_from_outside(source)
            and sizes.isdisjoint(source.shape[1:2])
            and any(v.shape[0] in sizes for v in alike)
        )

    def _has_time_second(self, source: Value) -> bool:
        """Whether the targets are the input moved or added up along dimension 1, as `tokens[:, 1:]` is."""
        history, whole = self.inquiry, self.inquiry.base(source)
        losses = [node for node in history.users.get(self.prediction, ()) if len(node.tensors) > 1]
        targets = [value for node in losses for value in node.tensors if not value.requires_grad]
        own = history.maker(source)
        for node in filter(
            None, map(history.maker, history.upstream(targets, lambda value: value is not whole))
        ):
            if not node.inputs or node.inputs[0] not in (source, whole):
                continue
            given = arguments(node)
            if is_a(node, Family.RUNS_ALONG):
                return leaves(given.get("dim", given.get("dims")), int) == [1]
            index = given.get("index") if own and own is not node and is_a(own, Family.INDEX) else None
            if isinstance(index, tuple) and index[0] == slice(None) and isinstance(index[1], slice):
                return own is not None and index[1].start is not None and own.args[1:] != node.args[1:]
        return False

    def _is_shuffled(self, source: Value) -> bool:
        """Rows in a random order are not the steps of a sequence."""
        if self.inquiry.maker(source) is None:
            shuffles = (isinstance(loader.sampler, RandomSampler) for loader in _loaders())
            return self._is_batch_first(source) and any(shuffles)
        index = self.inquiry.upstream(self.inquiry.program.producer[source].tensors[1:2])
        return self._is_batch_first(source) and any(
            node and node.random for node in map(self.inquiry.maker, index)
        )

    def _is_of_each_sample(self, softmax: Node) -> bool:
        """Whether it makes the prediction, or the attention of each sample. A column weighs the samples."""
        shape = softmax.shape or ()
        return len(shape) > 2 or (shape[-1] != 1 and shape == tuple(self.shape))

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
                advice = views.use_transpose(node)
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
        same, changed = self.probe.values(), self._changed(change, None)
        made = {value: node for node in self.probe.nodes for value in node.outputs}

        def has_left(value: Value) -> bool:
            if value in made and value.dtype is not None and same.tensor(value) is None:
                raise Unchecked("the model's results are too large to keep")
            moved = _moved(value, same, changed) if value in made else None
            return moved is not None and not _stays(moved, change)

        node = made[self.prediction]
        while (earlier := next(filter(has_left, node.tensors), None)) is not None:
            node = made[earlier]
        # A view can scramble the samples into what looks like another layout of them.
        feeding = made.get(node.inputs[0]) if node.inputs else None
        return feeding if feeding is not None and views.swaps_sizes(feeding) else node

    def _scrambles(self, node: Node, change: _Change) -> bool:
        """A reshape whose result has a dimension that is meant for the slices, which lie elsewhere."""
        return is_a(node, Family.RESHAPE) and change.size in (node.shape or ())

    def _blame(self, node: Node, change: _Change, moved: torch.Tensor) -> Explanation | None:
        history = self.inquiry
        rows = moved.reshape(len(moved), -1).any(dim=1)
        evidence = (
            f"In a trial, changing only sample {change.at} of {history.code(change.source)} changed "
            f"{int(rows.sum())} of the {len(rows)} rows of the prediction. Each sample should decide only its own."
        )
        clues: list[Clue] = []
        batch_first = _batch_first(node)
        if self._scrambles(node, change):
            advice = views.use_transpose(node)
        elif batch_first is not None and len(node.inputs[0].shape) == 3 and 1 not in node.inputs[0].shape[:2]:
            layout = "(batch, time, features)" if batch_first else "(time, batch, features)"
            clues = constructor_clues(node, f"this layer reads its input as {layout}")
            advice = (
                "It takes the samples for the steps of one sequence. Build it with "
                f"`batch_first={not batch_first}`."
            )
        elif batch_first is not None and self._is_shuffled(change.source):
            advice = (
                "It takes the whole batch for one sequence. Give it (batch, time, features), as with "
                "`.unsqueeze(-1)`, and build it with `batch_first=True`."
            )
        elif is_a(node, Family.SOFTMAX) and change.size == self.shape[0] and self._is_of_each_sample(node):
            clues = op_clues(node, f"this {node.op} runs across the samples")
            advice = "It should run within each sample: use `dim=-1`."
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
        mark = "sees the future" if "future" in problem else "mixes the samples"
        found = mistake_in(node, problem, mark, clues, evidence, advice)
        found.rows = [row_of(self.inquiry, node.inputs[0])]
        return found


def _batch_first(node: Node) -> bool | None:
    """None for an op that has no such option."""
    if is_a(node, Family.RECURRENT):
        return arguments(node).get("batch_first")
    layer = node.scope.module.get() if node.scope and is_a(node, Family.ATTENTION) else None
    return layer.batch_first if isinstance(layer, torch.nn.MultiheadAttention) else None


def _may_be_batch_first(history: History, sequences: Value) -> bool:
    """Where every step has a target, both readings are possible. Code that transposes knows the layout."""
    makers = filter(None, map(history.maker, history.upstream([sequences])))
    return (
        len(sequences.shape) == 3
        and 1 not in sequences.shape[:2]
        and not any(is_a(n, Family.MOVE) for n in makers)
    )


def _loaders() -> list[DataLoader[object]]:
    return [item for item in list(notebook.variables.values()) if issubclass(type(item), DataLoader)]


def _picks_one(node: Node) -> bool:
    return (
        is_a(node, Family.INDEX)
        and len(node.shape or ()) < len(node.inputs[0].shape)
        and len(node.tensors) == 1
    )


def _moved(value: Value, same: Trace, changed: Trace) -> torch.Tensor | None:
    """Which elements differ by more than rounding. None if none does."""
    before, after = same.tensor(value), changed.tensor(value)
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
        if size % change.size == 0:
            places = moved.movedim(dim, 0).reshape(size, -1).any(dim=1).nonzero()
            others = size // change.size
            strides = [stride for stride in range(1, others + 1) if others % stride == 0]
            if any((places // stride % change.size == change.at).all() for stride in strides):
                return True
    return False
