"""A graph as a `torch.fx.GraphModule`."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nbkit import compat
from nbkit.export import helpers
from nbkit.export.attributes import is_parameter
from nbkit.export.names import Names, one_line
from nbkit.export.outline import Call, Held, Outline, Step, values_of
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Ambient, Node, Value
from nbkit.graph.passes import at_recorded_size
from nbkit.graph.program import Program
from nbkit.graph.structure import leaves
from nbkit.store import allowed, portable
from nbkit.store.portable import NotPortable

_LITERALS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
# The code that fx generates refers to these, and an argument would hide them.
_RESERVED = """self torch inf nan device slice getattr setattr len pow abs bool complex divmod float int max
    min round""".split()
# The reads of one number, each with the cast that gives that number as a tensor.
_SCALAR_READS = {"bool": "bool", "is_nonzero": "bool", "int": "long", "index": "long"}
_SCALAR_READS |= {"item": "detach", "float": "detach"}


def to_fx(program: Program) -> fx.GraphModule:
    """
    >>> import nbkit
    >>> module = nbkit.trace(lambda x: (x * 2).relu(), torch.zeros(2)).to_fx()
    >>> [node.name for node in module.graph.nodes]
    ['x', 'mul', 'output', 'output_1']
    """
    outline = Outline(at_recorded_size(program), "to_fx")
    builder = _Builder(outline.arguments)
    for step in outline.steps:
        with portable.at(step.node, "to_fx"):
            _check_stateless(step)
    for ambient, block in itertools.groupby(outline.steps, key=lambda step: step.ambient):
        if ambient == Ambient():
            builder.add_all(list(block))
        else:
            builder.add_region(list(block), outline)
    try:
        return builder.finish(outline.result)
    except NotPortable as reason:
        raise Refusal(f"`to_fx` cannot express what the traced call returns: {reason}.") from None


class Region(torch.nn.Module):
    """Ops that run without grad, under autocast or with another default dtype. A graph has no `with`."""

    def __init__(self, body: fx.GraphModule, ambient: Ambient) -> None:
        super().__init__()
        self.body, self.ambient = body, ambient

    def forward(self, *operands: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for device, dtype in self.ambient.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            if self.ambient.default_dtype is not torch.float32:
                stack.enter_context(helpers.default_dtype(self.ambient.default_dtype))
            if not self.ambient.grad:
                stack.enter_context(torch.inference_mode() if self.ambient.inference else torch.no_grad())
            return self.body(*operands)


def check_tensor(actual: torch.Tensor, expected: Any, what: str) -> None:
    """A guard on contents. `torch.export` has no contents to look at, so it gets the check as an op."""
    if isinstance(expected, torch.Tensor):
        helpers.check(actual.shape, expected.shape, what)
    else:
        helpers.check(actual.numel(), 1, what)
    same = ((actual == expected) | ((actual != actual) & (expected != expected))).all()
    message = f"{what} is not what it was when recorded."
    if torch.compiler.is_compiling():
        compat.assert_in_graph(same, message)
    elif not same:
        raise RuntimeError(message)


# Or removing dead code would remove the guards.
for _check in (helpers.check, check_tensor):
    fx.has_side_effect(_check)


class _Builder:
    def __init__(self, arguments: Sequence[Value]) -> None:
        self.graph = fx.Graph()
        self.root = torch.nn.Module()
        self.attributes = Names([*dir(fx.GraphModule(self.root, fx.Graph())), "meta"])
        names = Names(_RESERVED)
        self.known: dict[Any, Any] = {v: self.graph.placeholder(names.new(v.name or "x")) for v in arguments}

    def finish(self, result: Any) -> fx.GraphModule:
        self.graph.output(self._argument(result))
        self.graph.lint()
        return fx.GraphModule(self.root, self.graph)

    def add_all(self, steps: Sequence[Step]) -> None:
        for step in steps:
            with portable.at(step.node, "to_fx"):
                if not isinstance(step.source, Call):
                    self.known[step.result] = self._argument(step.source)
                    continue
                name = step.result.name if isinstance(step.result, Value) else None
                made = self._call(_as_ops(step.source, step.node), name)
                made.stack_trace = _stack_trace(step.node)
                self._bind(step.result, made, step.node)

    def add_region(self, steps: Sequence[Step], outline: Outline) -> None:
        # Attributes are read out here, so that a region owns nothing.
        inside = set(steps)
        made = dict.fromkeys(value for step in steps for value in leaves(step.result, Value))
        operands = [v for v in dict.fromkeys(values_of([step.source for step in steps])) if v not in made]
        held = list(dict.fromkeys(_attributes([step.source for step in steps])))
        later = set(
            values_of([outline.result, *(step.source for step in outline.steps if step not in inside)])
        )
        results = tuple(value for value in made if value in later)
        body = _Builder([*operands, *held])  # type: ignore[list-item]
        body.add_all(steps)
        name = self.attributes.new("region")
        self.root.add_module(name, Region(body.finish(results), steps[0].ambient))
        call = self.graph.call_module(name, self._argument((*operands, *held)))
        for position, value in enumerate(results):
            self.known[value] = self.graph.call_function(operator.getitem, (call, position))

    def _bind(self, result: Any, made: fx.Node, node: Node) -> None:
        if isinstance(result, Value):
            self.known[result] = made
        elif isinstance(result, (tuple, list)):
            count = self.graph.call_function(len, (made,))
            what = f"The number of results at {node.source}"
            self._call(Call(helpers.check, (count, len(result), what)))
            for position, item in enumerate(result):
                self._bind(item, self.graph.call_function(operator.getitem, (made, position)), node)

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Call):
            return self._call(item)
        if isinstance(item, Held) and item not in self.known:
            self.known[item] = self._attribute(item)
        if isinstance(item, (Value, Held)):
            return self.known[item]
        if isinstance(item, (tuple, list)):
            return (list if isinstance(item, list) else tuple)(map(self._argument, item))
        if isinstance(item, dict):
            return {self._argument(key): self._argument(inner) for key, inner in item.items()}
        if isinstance(item, slice):
            return slice(*self._argument((item.start, item.stop, item.step)))
        if item is None or item is Ellipsis or type(item) in (*_LITERALS, fx.Node):
            return item
        raise NotPortable(f"a {type(item).__name__} there is neither a tensor nor plain data")

    def _attribute(self, held: Held) -> fx.Node:
        name, tensor = self.attributes.new(held.name), held.item
        if isinstance(tensor, torch.nn.Parameter):
            self.root.register_parameter(name, tensor)
        elif is_parameter(held):
            self.root.register_parameter(name, torch.nn.Parameter(tensor.detach()))
        else:
            self.root.register_buffer(name, tensor.detach())
        return self.graph.get_attr(name)

    def _call(self, call: Call, name: str | None = None) -> fx.Node:
        func, args, kwargs = call.func, self._argument(call.args), self._argument(call.kwargs)
        owner, _, last = (allowed.name_of(func) or "").rpartition(".")
        if last in ("__get__", "__set__"):
            attribute = owner.removeprefix("torch.Tensor.")
            func, args = getattr if last == "__get__" else setattr, (args[0], attribute, *args[1:])
        elif last in ("__getitem__", "__setitem__"):
            func = getattr(operator, last)
        elif owner == "torch.Tensor":
            func = last
        kind = "call_method" if isinstance(func, str) else "call_function"
        # fx would write `-2 ** size` for `operator.pow(-2, size)`.
        func = pow if func is operator.pow else func
        made = self.graph.create_node(kind, func, args, kwargs, name and Names([]).new(name))
        # Unpickling traces the module's code again, and must not go into these.
        made.meta["is_wrapped"] = func is len or getattr(func, "__module__", "").startswith("nbkit.")
        return made


def _as_ops(call: Call, node: Node) -> Call:
    """Check contents without handing them to Python, which `torch.export` could not follow."""
    if call.func is helpers.check_contents:
        return Call(check_tensor, call.args)
    if call.func is helpers.check and node.guard and node.guard.what == "value" and node.op in _SCALAR_READS:
        read, expected, what = call.args
        return Call(check_tensor, (Call(_SCALAR_READS[node.op], read.args), expected, what))
    return call


def _attributes(item: Any) -> list[Held]:
    found = []
    for leaf in leaves(item, (Held, Call)):
        found += [leaf] if isinstance(leaf, Held) else _attributes((leaf.args, leaf.kwargs))
    return found


def _check_stateless(step: Step) -> None:
    for held in _attributes((step.result, step.source)):
        if held.rebound:
            raise NotPortable(
                f"the graph assigns to the buffer `{held.name}`, and a `GraphModule` can only write into "
                "one. Use `copy_`, prune the graph to its result, or use `to_python`"
            )
        if not isinstance(held.item, torch.Tensor):
            raise NotPortable(
                f"a `GraphModule` has no place for this `{type(held.item).__name__}`. Export the forward "
                "pass with `for_eval()` or `prune`, or use `to_python`"
            )


def _stack_trace(node: Node) -> str:
    frames = [frame for frame in node.stack if not frame.library] or [node.source]
    return "".join(
        f'  File "{one_line(f.unit)}", line {f.line}, in {one_line(f.function)}\n    {one_line(f.text)}\n'
        for f in frames
    )
