"""A graph as the source of a module that needs only torch."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nbkit.export import helpers
from nbkit.export.attributes import Attributes
from nbkit.export.expressions import Expressions, dotted
from nbkit.export.names import Names, one_line
from nbkit.export.outline import Call, Held, Outline, Step, values_of
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Ambient, Node, Value, type_text
from nbkit.graph.passes import at_recorded_size
from nbkit.graph.program import Program
from nbkit.store import portable

_HEADER = '''"""A graph that nbkit recorded. It behaves as recorded, whatever `train()` and `eval()` say.
{usage}"""
'''
_USAGE = """
The weights are not in this text. They come with it:

    source = graph.to_python()
    torch.save(source.weights, "weights.pt")
    ...
    model = Model(torch.load("weights.pt"))
"""
_IMPORTS = {
    "contextlib": "import contextlib",
    "copy": "import copy",
    "math": "import math",
    "operator": "import operator",
    "Any": "from typing import Any",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
}
_BUILTINS = "abs bool complex divmod float int max min round slice".split()
_LONGEST_INLINE = 60


class Source(str):
    """The text of the module. `weights` is what its `Model(weights)` takes."""

    weights: dict[str, Any]


def to_python(program: Program) -> Source:
    """
    >>> import nbkit, torch
    >>> source = nbkit.trace(lambda x: (x * 2).relu(), torch.zeros(2)).to_python()
    >>> print(*source.splitlines()[-2:], sep="\\n")
            output = (x * 2).relu()
            return output
    """
    return _Writer(Outline(at_recorded_size(program), "to_python")).source()


@dataclass
class _Statement:
    step: Step
    text: str
    # If this only gives a name to an expression that is used once: that expression.
    inline: ast.expr | None = None


class _Writer:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.expressions = Expressions(self._lookup)
        self.attributes = Attributes(outline, self.expressions)
        self.names = Names(["self", *_IMPORTS, *_BUILTINS, *dir(helpers)])
        self.known = {value: dotted(self.names.new(value.name or "x")) for value in outline.arguments}
        self.uses = Counter(values_of([outline.result, *(step.source for step in outline.steps)]))
        self.statements: list[_Statement] = []

    def source(self) -> Source:
        self.attributes.write()
        forward = self._forward()
        weights = self.attributes.weights
        lines = [
            "class Model(torch.nn.Module):",
            f"    def __init__(self, weights{'' if weights else '=None'}):",
            *(f"        {line}" for line in ["super().__init__()", *self.attributes.lines]),
            "",
            *(f"    {line}".rstrip() for line in forward),
        ]
        parts = [inspect.getsource(helper) for helper in self.expressions.helpers]
        body = "\n\n".join([*parts, "\n".join(lines)])
        imports = [line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\b", body)]
        header = _HEADER.format(usage=_USAGE if weights else "")
        source = Source("\n".join([header, *imports, "\n", body, ""]))
        source.weights = weights
        return source

    def _lookup(self, item: Value | Held) -> ast.expr:
        return dotted(f"self.{self.attributes.name[item]}") if isinstance(item, Held) else self.known[item]

    def _forward(self) -> list[str]:
        arguments = {ast.unparse(self.known[value]): value for value in self.outline.arguments}
        for step in self.outline.steps:
            with portable.at(step.node, "to_python"):
                self._add(step)
        self._settle()
        try:
            result = ast.unparse(self.expressions.of(self.outline.result))
        except portable.NotPortable as reason:
            raise Refusal(f"`to_python` cannot express what the traced call returns: {reason}.") from None
        body = [f"# {name}: {one_line(type_text(value))}" for name, value in arguments.items()]
        said: list[str] = []
        for ambient, block in itertools.groupby(
            self.statements, key=lambda statement: statement.step.ambient
        ):
            managers = self._managers(ambient)
            body += [f"with {', '.join(managers)}:"] if managers else []
            for statement in block:
                origin = _origin(statement.step.node)
                lines = [*(f"# {one_line(text)}" for text in origin if text not in said), statement.text]
                body += [f"    {line}" if managers else line for line in lines]
                said = origin
        body.append(f"return {result}")
        return [f"def forward({', '.join(['self', *arguments])}):", *(f"    {line}" for line in body)]

    def _managers(self, ambient: Ambient) -> list[str]:
        managers = [f"torch.autocast({device!r}, {dtype})" for device, dtype in ambient.autocast]
        if ambient.default_dtype is not Ambient().default_dtype:
            self.expressions.helpers[helpers.default_dtype] = None
            managers.append(f"default_dtype({ambient.default_dtype})")
        if not ambient.grad:
            managers.append("torch.inference_mode()" if ambient.inference else "torch.no_grad()")
        return managers

    def _add(self, step: Step) -> None:
        result, source = step.result, step.source
        is_alias = isinstance(source, Value) or (isinstance(source, Held) and not source.rebound)
        if is_alias and isinstance(result, Value):
            if isinstance(source, Value):
                self._settle()
            self.known[result] = self.expressions.of(source)
            return
        self._take_inline(step)
        if result is None and isinstance(source, Call):
            self._settle()
            self.statements.append(_Statement(step, self.expressions.statement(source)))
            return
        expression = self.expressions.of(source)
        text = ast.unparse(expression)
        if isinstance(result, Value) and self._can_inline(step, text):
            # It gets a variable only if the next statements do not take it in.
            self.statements.append(_Statement(step, text, expression))
            return
        self._settle()
        self.statements.append(_Statement(step, f"{ast.unparse(self._target(result, step.node))} = {text}"))

    def _can_inline(self, step: Step, text: str) -> bool:
        node = step.node
        pure = isinstance(step.source, Call) and not (node.writes or node.random)
        return pure and not step.result.name and self.uses[step.result] == 1 and len(text) <= _LONGEST_INLINE

    def _take_inline(self, step: Step) -> None:
        """Fold the last statements into this one, where they come from the same line and only serve it."""
        operands = set(values_of(step.source))
        while self.statements and (last := self.statements[-1]).inline is not None:
            same_place = last.step.ambient == step.ambient and _origin(last.step.node) == _origin(step.node)
            if last.step.result not in operands or not same_place:
                break
            self.known[last.step.result] = last.inline
            self.statements.pop()
        if not operands <= self.known.keys():
            self._settle()

    def _settle(self) -> None:
        """Give variables to the last statements, which nothing took in."""
        waiting = list(itertools.takewhile(lambda last: last.inline, reversed(self.statements)))
        for statement in reversed(waiting):
            target = self._target(statement.step.result, statement.step.node)
            statement.text, statement.inline = f"{ast.unparse(target)} = {statement.text}", None

    def _target(self, result: Any, node: Node) -> ast.expr:
        if isinstance(result, Held):
            return self._lookup(result)
        if isinstance(result, Value):
            self.known[result] = dotted(self.names.new(result.name or node.op))
            return self.known[result]
        if isinstance(result, (tuple, list)):
            # Unpacking raises if their number has changed, as it should.
            return ast.Tuple([self._target(item, node) for item in result])
        return dotted("_")


def _origin(node: Node) -> list[str]:
    """The comments above a statement: the user's line, and the module that was running."""
    origin = [f"{node.source}: {node.source.text.strip()}"]
    return [*origin, f"{node.module} ({node.scope.module.kind})"] if node.scope else origin
