"""The explorer's side panel: a node with its values and operands, or its turn in the chain rule."""

from __future__ import annotations

from html import escape

import torch

from nbkit.draw import labels, style, text
from nbkit.draw.source import frame_html, stack_html
from nbkit.graph.node import Kind, Node, Value, type_text
from nbkit.notebook.explorer.browsing import Browsing
from nbkit.notebook.explorer.charts import chart, real_numbers
from nbkit.notebook.explorer.markup import alert, brief, facts, grid, heading, link, note, tensor_html
from nbkit.observe.chain import Derivation, Path
from nbkit.observe.costs import bytes_text, flops_text, seconds_text

_MOST_OPERANDS = 8
_MOST_RESULTS = 2
_MOST_PATHS = 4
_MOST_IN_A_MATRIX = 36
_KEYS = {
    "↑ ↓": "go from box to box",
    "Enter": "inspect, unfold or fold",
    "← →": "step through a trial",
    "Space": "play",
    "[ ]": "another pass or block",
    "+ − 0": "zoom, fit",
    "Shift+arrows": "pan",
    "/": "search",
    "Esc": "back to the notebook",
}


def help_html(problem: str) -> str:
    return (
        alert(problem)
        + "<p>Click a node to inspect it, a blue box to unfold it, and a frame's title to fold it. "
        + "Drag to pan; scroll to zoom.</p>"
        + heading("Keys")
        + facts(_KEYS.items())
    )


class Details:
    def __init__(self, browsing: Browsing, node: Node) -> None:
        self.browsing, self.outline, self.node = browsing, browsing.outline, node
        self.seen = self.outline.seen(node)

    def html(self, problem: str) -> str:
        node, outline, moment = self.node, self.outline, self.browsing.moment
        derivation = moment.derivation if moment is not None and moment.node is node else None
        reached = self._has_run(node)
        headline = labels.single(outline, self.seen).headline
        parts = [f"<h4>{'Back through ' if derivation else ''}{escape(headline)}</h4>"]
        if node.scope is not None:
            parts.append(note(f"in {node.module} ({node.scope.module.kind})"))
        parts.append(
            alert(
                problem or (reached and outline.error(node)) or outline.notes.marks.get(node) or node.reason
            )
        )
        if outline.trace.gradient_trouble(node) and reached:
            parts.append(alert("In the backward pass, this op turns finite gradients into NaN or infinity."))
        if node in outline.notes.outdated:
            parts.append(
                alert(f"Outdated: {outline.notes.outdated[node] or 'it comes from an outdated value'}.")
            )
        parts += [self._address(), frame_html(node.source), self._turn()]
        if derivation is not None:
            parts.append(self._chain_rule(derivation))
        elif reached:
            parts += [self._value(value) for value in node.outputs[:_MOST_RESULTS] if value.dtype is not None]
        if node.tensors:
            parts += [heading("Operands"), self._operands()]
        if node.kind in (Kind.OP, Kind.BACKWARD, Kind.UPDATE):
            parts += [heading("Cost"), self._cost()]
        if len(node.stack) > 1:
            parts += [heading("Call stack"), stack_html(node)]
        return "".join(parts)

    def _has_run(self, node: Node) -> bool:
        timeline, step = self.browsing.timeline, self.browsing.step
        return timeline is None or step is None or timeline.has_run(node, step)

    def _address(self) -> str:
        if not self.node.outputs:
            return ""
        address = escape(self.outline.address(self.node.outputs[0]))
        button = '<button data-do="copy" aria-label="Copy the address">Copy</button>'
        return f'<div><span class="nbkit-address">{address}</span>{button}</div>'

    def _cost(self) -> str:
        if self.browsing.costs is None:
            return '<button data-do="measure" title="Makes a few trials">Measure</button>'
        if (cost := self.browsing.costs.get(self.node)) is None:
            return note("It did not run.")
        times = {"forward": cost.forward_seconds, "backward": cost.backward_seconds}
        sizes = {"result": cost.bytes, "saved for backward": cost.saved_bytes, "state": cost.state_bytes}
        rows = [(name, seconds_text(seconds)) for name, seconds in times.items() if seconds]
        rows += [("FLOPs", flops_text(cost.flops))] if cost.flops else []
        rows += [(name, bytes_text(size)) for name, size in sizes.items() if size]
        return facts(rows) if rows else note("None to speak of.")

    def _turn(self) -> str:
        member = self.browsing.member()
        if member is None or member.parent is None:
            return ""
        members = member.parent.children
        return (
            '<div class="nbkit-turn"><button data-do="earlier" aria-label="Earlier repeat">‹</button> '
            '<button data-do="later" aria-label="Later repeat">›</button> '
            f"repeat {members.index(member) + 1:,} of {len(members):,}</div>"
        )

    def _name(self, value: Value) -> str:
        return (value.name or self.outline.address(value)).removeprefix(f"{self.node.module}.")

    def _link(self, words: str, node: Node) -> str:
        return link(words, self.outline.program.nodes.index(node))

    # The forward pass.

    def _value(self, value: Value) -> str:
        outline = self.outline
        tensor = outline.trace.tensor(value)
        is_now = tensor is not None and not outline.replayed and (value.live or outline.is_read_now(value))
        parts = [heading("Value, as it is now" if is_now else "Value")]
        parts.append(f"<div>{escape(type_text(outline.trace.typed(value)))}</div>")
        if tensor is not None:
            parts.append(tensor_html(tensor, style.ACCENT))
        elif outline.replayed:
            parts.append(note("Too large to keep."))
        else:
            missing = "Not computed" if self.node.deferred or self.node.op == "placeholder" else "Not kept"
            parts.append(note(f"{missing}. Step through a trial to see it."))
        return "".join(parts) + self._gradient(value)

    def _gradient(self, value: Value) -> str:
        timeline, step = self.browsing.timeline, self.browsing.step
        gradient, title, paths = self.outline.trace.gradient(value), "Gradient", ""
        if timeline is not None and step is not None:
            if (gathered := timeline.gathered(self.node, value, step)) is None:
                return ""
            if gathered.paths:
                last = gathered.paths[-1]
                paths = grid(self._sum(last))
                if last is not timeline.trial.chain.arrivals[value][-1]:
                    gradient, title = last.total, "Gradient so far"
        return "" if gradient is None else heading(title) + tensor_html(gradient, style.GRADIENT) + paths

    def _operands(self) -> str:
        outline, operands = self.outline, self.node.tensors
        sources = {value: source for source, value in outline.sources[self.node]}
        rows = []
        for value in operands[:_MOST_OPERANDS]:
            source = sources.get(value)
            contents = brief(outline.trace.tensor(value)) if source is None or self._has_run(source) else ""
            if source is not None and value not in source.outputs:
                contents = f"as {source.op} left it"
            elif contents and outline.is_read_now(value):
                contents = f"now {contents}"
            name = self._name(value)
            kind = note(type_text(outline.trace.typed(value)))
            rows.append(
                (escape(name) if source is None else self._link(name, source), escape(contents) + kind)
            )
        more = len(operands) - _MOST_OPERANDS
        return grid(rows) + (note(f"and {more:,} more") if more > 0 else "")

    # The backward pass.

    def _chain_rule(self, step: Derivation) -> str:
        parts = [heading("Gradient that comes in")]
        for value, gradient in list(step.incoming.items())[:_MOST_RESULTS]:
            if len(self.node.outputs) > 1:
                parts.append(note(f"of {self._name(value)}"))
            parts.append(
                note("Too large to keep.") if gradient is None else tensor_html(gradient, style.GRADIENT)
            )
        if not step.incoming:
            parts.append(note("That of the whole tensor, of which this op wrote a part."))
        # In the order of the operands, which is not autograd's.
        operands = [value for value in dict.fromkeys([*self.node.inputs, *step.paths]) if value in step.paths]
        for path in map(step.paths.__getitem__, operands[:_MOST_OPERANDS]):
            parts += [f'<h5>Back to <span class="nbkit-name">{escape(self._name(path.to))}</span></h5>']
            parts.append(grid([*self._product(path), *self._sum(path)]))
        return "".join(parts)

    def _product(self, path: Path) -> list[tuple[str, str]]:
        passed = escape(brief(path.gradient)) or "too large to show"
        if path.local is None or path.gradient is None:
            return [("passed back", passed)]
        (incoming,) = path.through.incoming.values()
        assert incoming is not None
        slopes, sign = _slopes(path.local, incoming, path.gradient)
        if incoming.numel() == 1 and path.gradient.numel() == 1:
            passed = f"{escape(brief(incoming))} × {slopes} = {passed}"
        elif sign:
            passed = f"{passed}{note(f'incoming {sign} local')}"
        return [("local derivative", slopes), ("passed back", passed)]

    def _sum(self, path: Path) -> list[tuple[str, str]]:
        """Where paths join, each share that has come, and their sum."""
        assert self.browsing.timeline is not None
        rows = []
        come, total = path.so_far, path.total
        if len(path.joined) > 1:
            if len(come) > _MOST_PATHS:
                rows.append(("", f"{text.count(len(come) - _MOST_PATHS, 'earlier path')}"))
            for share in come[-_MOST_PATHS:]:
                through = share.through.node
                name = self._name(through.outputs[0]) if through.name else through.op
                sign = "" if share is come[0] else "+ "
                rows.append((f"{sign}by {self._link(name, through)}", escape(brief(share.gradient))))
            waiting = len(path.joined) - len(come)
            later = note(f"{text.count(waiting, 'path')} to come") if waiting else ""
            rows.append(("sum", f"<b>{escape(brief(total))}</b>{later}"))
        held = self.browsing.timeline.trial.chain.held[path.through.backward].get(path.to)
        if held is not None and total is not None and path is path.joined[-1]:
            rows.append(("+ from before", escape(brief(held))))
            rows.append((escape(f"{self._name(path.to)}.grad"), f"<b>{escape(brief(held + total))}</b>"))
        return rows


def _slopes(jacobian: torch.Tensor, incoming: torch.Tensor, outgoing: torch.Tensor) -> tuple[str, str]:
    """A Jacobian in its shortest form, and the operator that applies it to the incoming gradient."""
    off_diagonal = ~torch.eye(*jacobian.shape, dtype=torch.bool, device=jacobian.device)
    if incoming.numel() == 1:
        return escape(text.numbers(jacobian.reshape(outgoing.shape), jacobian.numel()) or ""), "×"
    if incoming.numel() == outgoing.numel() and not jacobian[off_diagonal].any():
        slopes = jacobian.diagonal().reshape(outgoing.shape)
        return escape(text.numbers(slopes, slopes.numel()) or ""), "×"
    if jacobian.numel() > _MOST_IN_A_MATRIX:
        return chart(real_numbers(jacobian), style.ACCENT), "@"
    rows = ("".join(f"<td>{number + 0:.3g}</td>" for number in row) for row in jacobian.tolist())
    return f'<table class="nbkit-matrix"><tr>{"</tr><tr>".join(rows)}</tr></table>', "@"
