"""Walking a program backwards and forwards, and calling its values what the user calls them."""

from __future__ import annotations

import ast
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch

from nbkit.graph.depend import edges, is_view
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, is_a, plain
from nbkit.graph.origin import Frame, Scope
from nbkit.graph.program import Program
from nbkit.observe.trace import Trace
from nbkit.source.files import notebook

_LONGEST_EXPRESSION = 28
_DEEPEST, _LONGEST_LIST, _MOST_PARTS = 3, 256, 10_000
_LAYERS = Family.PRODUCT | Family.CONVOLUTION | Family.RECURRENT | Family.FEATURES_LAST
_TORCH_LAYERS = os.path.join("torch", "nn", "modules")
_MAKES_TENSOR = re.compile(r"from_numpy|[tT]ensor\(|asarray")


def is_from_outside(value: Value) -> bool:
    """Whether no recorded line made it, so that its site is only where it was first used."""
    live = value.live
    if live is None or live.created or value.declared or live.role == "placeholder":
        return False
    # `from_numpy` is seen where it is called, but `torch.Tensor([...])` only once its result is used.
    return not live.constant or bool(value.name and not _MAKES_TENSOR.search(value.site.source.text))


class History:
    """A program, with what one run or the recording saw of it."""

    def __init__(self, program: Program, trace: Trace) -> None:
        self.program, self.trace = program, trace

    @cached_property
    def births(self) -> list[Node]:
        """The nodes at which a NaN or an infinity began. Some may have been forgotten since."""
        program = self.program
        own = [program.producer.get(program.own(node.outputs[0]), node) for node in self.trace.births]
        return [node for node in own if node in self.order or not node.site.run.replaced]

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.program.nodes)}

    @cached_property
    def _edges(self) -> dict[Node, list[tuple[Node, Value]]]:
        return edges(self.program.nodes)

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        found = defaultdict(list)
        for node in self.program.nodes:
            for value in node.tensors:
                found[value].append(node)
        return found

    @cached_property
    def _paths(self) -> dict[int, str]:
        """By id: how to reach the tensors in the notebook's lists and plain objects, as `layers[0].weight`."""
        found: dict[int, str] = {}
        level = [
            (name, item)
            for name, item in list(notebook.variables.items())
            if name[0] != "_" and name != "Out"
        ]
        for _ in range(_DEEPEST):
            level = [part for path, item in level for part in _parts(path, item)][:_MOST_PARTS]
            found |= {
                id(item): path for path, item in reversed(level) if issubclass(type(item), torch.Tensor)
            }
        return found

    def maker(self, value: Value) -> Node | None:
        """The op that made a value; None for an input, for state and for what was forgotten."""
        node = self.program.producer.get(value)
        if node is None or node.kind is not Kind.OP or (value.is_weight and node.op != "to"):
            return None
        return node

    def sources(self, node: Node) -> list[tuple[Node, Value]]:
        """Each operand, with the node that made it or last wrote to it."""
        return [pair for pair in self._edges.get(node, ()) if pair[1].dtype is not None]

    def before(self, node: Node) -> tuple[Node, ...]:
        return self.program.nodes[: self.order.get(node, 0)]

    def after(self, node: Node) -> tuple[Node, ...]:
        return self.program.nodes[self.order.get(node, -1) + 1 :]

    def entry(self, value: Value, has: Callable[[Value], bool]) -> Value:
        """Follow a property back to the first value that had it: where the float64 came in, say."""
        while (node := self.maker(value)) is not None:
            earlier = next(filter(has, node.tensors), None)
            if earlier is None:
                break
            value = earlier
        return value

    def base(self, value: Value) -> Value:
        """The tensor that a view, or a view of a view, looks at."""
        while (node := self.maker(value)) is not None and is_view(node):
            value = node.inputs[0]
        return value

    def upstream(
        self, values: Iterable[Value], through: Callable[[Value], bool] = lambda value: True
    ) -> Iterator[Value]:
        """These values and those that they were computed from, nearest first."""
        todo = deque(dict.fromkeys(values))
        seen = set(todo)
        while todo:
            yield (value := todo.popleft())
            if (node := self.maker(value)) is None or not through(value):
                continue
            for source, operand in self.sources(node):
                # After a write through a view, the contents come from the writer too.
                written = () if operand in source.outputs or operand.is_weight else source.outputs
                for earlier in (*written, operand):
                    if earlier not in seen:
                        seen.add(earlier)
                        todo.append(earlier)

    def downstream(self, values: Iterable[Value]) -> Iterator[Node]:
        """The nodes that use these values or what is computed from them, nearest first."""
        todo, seen = deque(values), set()
        while todo:
            for node in self.users.get(todo.popleft(), ()):
                if node not in seen:
                    seen.add(node)
                    todo.extend(value for value in node.outputs if not value.is_weight)
                    yield node

    def has_layer_after(self, node: Node) -> bool:
        """Whether a node's result goes on into a trained layer. A bias is no layer."""
        later = (
            value for user in self.downstream(node.outputs) if user.kind is Kind.OP for value in user.inputs
        )
        return any(value.is_weight and value.requires_grad and len(value.shape) > 1 for value in later)

    def inputs_of_layers(self, results: Iterable[Value]) -> Iterator[Value]:
        """The data behind some results, as it meets a trained weight."""
        for node in filter(None, map(self.maker, self.upstream(results, lambda value: value.requires_grad))):
            weighs = is_a(node, _LAYERS) or plain(node) == "mul"
            if weighs and any(
                v.requires_grad and (v.is_weight or v.memory in self.program.state) for v in node.tensors
            ):
                yield from (value for value in node.tensors if not (value.requires_grad or value.is_weight))

    def writers(self, memory: int) -> list[Node]:
        """The nodes that wrote to a memory. That of a gradient is minus that of its tensor."""
        return [node for node in self.program.nodes if memory in node.writes and not node.error]

    def name(self, value: Value) -> str:
        """Its variable, or else the expression or the layer that made it."""
        if value.name:
            return value.name
        node = self.program.producer.get(value)
        if value.live is not None:
            return (value.is_weight and self._paths.get(id(value.live.get()))) or value.live.role
        if node is None or node.kind is not Kind.OP:
            return _expression(value.site.source) or "operand"
        if node.stack and node.stack[-1].library:
            # The op inside one of torch's layers is that layer's result; in a larger model it is not.
            is_layer = node.module and _TORCH_LAYERS in node.stack[-1].file
            return f"{node.module if is_layer else node.op}(...)"
        return _expression(node.source) or f"{node.op}(...)"

    def code(self, value: Value) -> str:
        return f"`{self.name(value)}`"


def _parts(path: str, item: Any) -> list[tuple[str, Any]]:
    """Asks only for types and `__dict__`, so that none of the user's code runs."""
    if type(item) in (list, tuple, dict) and len(item) <= _LONGEST_LIST:
        pairs = item.items() if type(item) is dict else enumerate(item)
        return [(f"{path}[{key!r}]", part) for key, part in pairs if type(key) in (int, str)]
    if type(item).__module__ == "__main__" and type(item).__dictoffset__:
        return [(f"{path}.{name}", part) for name, part in vars(item).items() if name[:1] != "_"]
    return []


def only_rearranges(node: Node) -> bool:
    """Whether its result holds nothing but numbers of its first operand."""
    return is_a(node, Family.COPIES | Family.MOVE | Family.RESHAPE | Family.INDEX | Family.CAST)


def loop_depth(node: Node) -> int:
    return sum(len(frame.loops) for frame in node.stack)


def is_held(scope: Scope) -> bool:
    """Whether the model knows of a layer that it calls: `parameters()` and `eval()` reach only those."""
    model, layer = scope.outermost.module.get(), scope.module.get()
    return model is None or any(module is layer for module in model.modules())


def has_named_layer(node: Node) -> bool:
    """A layer that is called where it is made, as in `nn.MSELoss()(a, b)`, has only its class's name."""
    return node.scope is not None and node.scope.module.path != node.scope.module.kind


def title(node: Node) -> str:
    """Such as "`scores` (matmul)"."""
    in_layer = node.module and (node.func is None or (node.stack and node.stack[-1].library))
    name = node.module if in_layer and has_named_layer(node) else node.name
    return f"`{name}` ({node.op})" if name else f"`{node.op}`"


def _expression(frame: Frame) -> str | None:
    text = frame.text[slice(*frame.columns)] if frame.columns else ""
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        # It goes on in the next line.
        return None
    return text if len(text) <= _LONGEST_EXPRESSION else None
