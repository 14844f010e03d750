"""Graph mode: record each op, and infer the shape of its result without computing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.live import LiveRole
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Family, Op, Role, arguments, facts, is_a
from nbkit.graph.structure import leaves, replace
from nbkit.record.builder import Operands
from nbkit.record.deferred import realize
from nbkit.record.deferred import tensors as deferred
from nbkit.record.deferred.tensors import Deferred, Unknowable
from nbkit.record.recorder import Recorder
from nbkit.record.recording import Recording
from nbkit.record.sizes import propagate
from nbkit.record.sizes.examples import Meta
from nbkit.record.sizes.infer import CannotInfer, Output, Question
from nbkit.record.sizes.symbols import Symbol, number_of
from nbkit.record.spy import Spy, note_reach
from nbkit.source.stack import CodeSite


class GraphMode(Recorder):
    mode = "graph"
    runs = False

    def __init__(self, recording: Recording, make_real: Callable[[Recording, Deferred], None]) -> None:
        super().__init__(recording)
        self.unapplied = recording.unapplied
        self._realize = partial(make_real, recording)
        # Attributes that hold a graph-mode tensor only while ops are recorded: [module, name, real, ours].
        self._overlay: dict[tuple[int, str], list[Any]] = {}
        self._computed: realize.Computed = {}

    def compute(
        self,
        op: Op,
        func: Any,
        args: Any,
        kwargs: Any,
        site: CodeSite,
        like: Callable[..., Any] | None = None,
        role: LiveRole | None = None,
        infer: Callable[[Node, Operands], Sequence[Any]] | None = None,
        **unused: Any,
    ) -> Any:
        """`like` is a function with the same shapes as `func`; `infer` gives the answers itself."""
        __tracebackhide__ = True
        node, operands = self.begin(op, func, args, kwargs, site)
        node.versions = {
            v.tracked: v.tracked.version
            for v in operands
            if v.live is not None and v.tracked.version is not None
        }
        changes_first = op.name == "setitem" or (op.name.startswith("set_") and op.name != "set_")
        if op.name == "set_grad":
            self.unapplied.gradients[node.writes[0]] = len(args) > 1 and args[1] is not None
            return self.append(node)
        node.returns_first, node.sends = changes_first, op.role is Role.COLLECTIVE
        try:
            answers = infer(node, operands) if infer else self._infer(node, operands, like, site)
        except Refusal:
            raise
        except Exception as error:
            if isinstance(error, CannotInfer) or any(None in value.shape for value in operands):
                raise Refusal(
                    f"Graph mode cannot tell the shape of `{op.name}` at {site.quote()}\n"
                    f"The reason: {error if isinstance(error, CannotInfer) else f'a size depends on data ({error})'}.\n"
                    "Record this part with `%immediate_on`, or use `%mode off`."
                ) from None
            self.fail(node, error, operands)
            raise
        first = next(answer for answer in answers if not isinstance(answer, Exception))
        if first is not None and not leaves(first, Output) and not node.opaque:
            if operands:
                self.reads.guard("layout", op.name, func, node.args, first, site, **node.kwargs)
            return first
        result = self._adopt_all(node, operands, answers, first)
        node.returns_first = changes_first and node.result is not None
        if role == "parameter":
            compat.mark_parameter(result)
        self.finish(node, None if changes_first else result, site, role)
        return None if changes_first else result

    def _infer(self, node: Node, operands: Operands, like: Any, site: CodeSite) -> list[Any]:
        def contents(value: Value) -> torch.Tensor | None:
            return None if value.placeholder else self.contents({value: operands[value]}, site)[value]

        func = like or propagate.returning(node)
        if like is None and not facts(node).known:
            func = partial(self._spied, node, func, site)
        question = Question(
            node.op, func, node.args, node.kwargs, self.examples(operands), node.ambient, contents
        )
        is_real = not any(value.placeholder or value.tracked.vague for value in operands)
        return self.recording.inference.answers(question, first_is_real=is_real)

    def _spied(self, node: Node, func: Any, site: CodeSite, /, *args: Any, **kwargs: Any) -> Any:
        """Another library's op, on the stand-ins for its operands. Its own kernel may draw, unseen."""
        with Spy() as spy:
            result = func(*args, **kwargs)
        values = [value for value in leaves((node.args, node.kwargs), Value) if value.dtype is not None]
        stand_ins = dict(zip(values, leaves((args, kwargs), torch.Tensor)))
        with compat.without_fakes():
            note_reach(self, node, stand_ins, spy, site)
        node.random = node.random or spy.random or compat.namespace(node.func) is not None
        return result

    def examples(self, operands: Operands) -> dict[Value, Sequence[Any]]:
        try:
            found: dict[Value, Sequence[Any]] = {
                v: v.tracked.examples or (Meta.of(real),) for v, real in operands.items()
            }
        except NotImplementedError as error:
            raise CannotInfer(str(error)) from None
        for value in found:
            if value.memory in self.unapplied.tracked and not value.requires_grad:
                found[value] = [m and m._replace(requires_grad=True, leaf=False) for m in found[value]]
        return found

    def _adopt_all(self, node: Node, operands: Operands, answers: Sequence[Any], first: Any) -> Any:
        outputs = leaves(first, Output)
        worlds = [leaves(answer, Output) for answer in answers]
        vague = any(value.tracked.vague for value in operands) or any(output.vague for output in outputs)
        adopted = []
        for index, output in enumerate(outputs):
            examples = [world[index].meta if len(world) == len(outputs) else None for world in worlds]
            adopted.append(self._adopt(node, operands, output, examples, vague))
        values, tensors = (iter(column) for column in (zip(*adopted) if adopted else ((), ())))
        template = replace(first, Output, lambda _: next(values))
        node.result = template if leaves(template, Value) else None
        return replace(first, Output, lambda _: next(tensors))

    def _adopt(
        self, node: Node, operands: Operands, output: Output, examples: Sequence[Meta | None], vague: bool
    ) -> tuple[Value | None, torch.Tensor]:
        value = self.new_value(examples, node, vague)
        base = None if output.alias is None else list(operands)[output.alias]
        if base is not None and output.same:
            tensor = operands[base]
        else:
            tensor = self.new_tensor(value)
            if base is not None:
                value.contiguous = base.contiguous if is_a(node, Family.DETACH) else _in_order(output.meta)
        adopted = self.adopt(node, tensor, value, base, output.same)
        if adopted is not None and isinstance(tensor, Deferred):
            tensor.value = adopted
        if base is not None and node.writes and value.requires_grad and not output.meta.leaf:
            self.unapplied.tracked.add(base.memory)
        return adopted, tensor

    def new_value(self, examples: Sequence[Meta | None], node: Node, vague: bool = False) -> Value:
        meta = next(meta for meta in examples if meta)
        value = Value((), meta.dtype, meta.device, meta.requires_grad, node.site)
        propagate.settle(self.recording, value, examples, vague)
        value.placeholder = next(
            (operand.placeholder for operand in node.inputs if operand.placeholder), None
        )
        return value

    def new_tensor(self, value: Value) -> torch.Tensor:
        self.unapplied.any_tensors = True
        return (Unknowable if value.placeholder else Deferred)(value, self._realize)

    def wrote(self, memories: Sequence[int]) -> None:
        self.unapplied.written.update(memories)
        super().wrote(memories)

    def unrecorded(self, op: Op, func: Any, args: Any, kwargs: Any) -> Any:
        value = self.tracker.known(args[0]) if args else None
        if value is None or op.role is Role.RAW:
            return func(*args, **kwargs)
        if op.role in (Role.IGNORE, Role.AUTOGRAD):
            return (
                deferred.about(value, func, args, kwargs) if value.tracked.examples else func(*args, **kwargs)
            )
        if op.name == "format" and args[1] and not value.shape:
            site = self.recording.stack.site(sys._getframe(3))
            return func(self.contents({value: args[0]}, site)[value], *args[1:])
        return func(*args, **kwargs) if self._is_current(value, args[0]) else deferred.text(value)

    def _is_current(self, value: Value, real: Any) -> bool:
        return not isinstance(real, Deferred) and value.memory not in self.unapplied.written

    def contents(self, operands: Operands, site: CodeSite) -> Operands:
        unknown = [
            value
            for value, real in operands.items()
            if (real.number is None if isinstance(real, Symbol) else not self._is_current(value, real))
        ]
        if not unknown:
            return replace(operands, Symbol, number_of)
        remembered = self._computed
        self.leave(for_good=False)
        try:
            computed = realize.evaluate(self.recording, unknown, site, remembered)
        finally:
            self.enter()
        self._computed = remembered
        return replace(operands | dict(zip(unknown, computed)), Symbol, number_of)

    def backward(self, node: Node, operands: Operands, args: Any, kwargs: Any) -> tuple[Any, list[Value]]:
        __tracebackhide__ = True
        given = arguments(node)
        roots = leaves(given["outputs"], Value)
        try:
            self._check_roots(roots, node, operands)
        except RuntimeError as error:
            self.fail(node, error, operands)
            raise
        reached = self._reached(roots)
        if node.op == "backward":
            return None, [value for value in reached if value.live is not None]
        gradients: list[Any] = []
        for value in leaves(given["inputs"], Value):
            if value not in reached and given["allow_unused"] and not given["materialize_grads"]:
                gradients.append(None)
                continue
            tracked = bool(given["create_graph"])
            examples = self.examples({value: operands[value]})[value]
            examples = [m and m._replace(requires_grad=tracked, leaf=not tracked) for m in examples]
            gradients.append(self.new_value(examples, node, value.tracked.vague))
        node.result = tuple(gradients)
        tensors = tuple(value and self.new_tensor(value) for value in gradients)
        for tensor, value in zip(tensors, gradients):
            if value is not None:
                self.tracker.bind(tensor, value)
        return tensors, []

    def _check_roots(self, roots: list[Value], node: Node, operands: Operands) -> None:
        """Let autograd make its own objections, to a stand-in with no history."""
        given = arguments(node)["grad_outputs"] is not None
        for root in roots:
            meta = next(filter(None, self.examples({root: operands[root]})[root]))
            scalar = given or all(size == 1 for size in root.shape)
            with torch.enable_grad():
                torch.zeros(1 if scalar else 2, requires_grad=meta.requires_grad).backward()

    def _reached(self, roots: list[Value]) -> dict[Value, None]:
        """The values that gradients flow to: back through the nodes, until only leaves are left."""
        reached = dict.fromkeys(roots)
        frontier = {value for value in roots if value.live is None}
        memories = {value.memory for value in frontier}
        for node in reversed(self.recording.nodes):
            if not frontier:
                break
            if frontier.isdisjoint(node.outputs) and memories.isdisjoint(node.writes):
                continue
            frontier.difference_update(node.outputs)
            for value in node.inputs if node.ambient.grad else ():
                if (value.requires_grad or value.memory in self.unapplied.tracked) and value not in reached:
                    reached[value] = None
                    if value.live is None:
                        frontier.add(value)
                        memories.add(value.memory)
        return reached

    def filled(self, node: Node) -> None:
        self.unapplied.gradients.update((memory, True) for memory in node.writes if memory < 0)

    def cleared(self, node: Node, to_none: bool) -> None:
        if to_none:
            self.unapplied.gradients.update(dict.fromkeys(node.writes, False))

    def gradient(self, node: Node, tensor: torch.Tensor, of: Value) -> torch.Tensor | None:
        exists = self.unapplied.gradients.get(-abs(of.memory))
        if exists is None:
            exists = not isinstance(tensor, Deferred) and tensor.grad is not None
        if not exists or not of.requires_grad:
            return None
        node.result = self.new_value(
            propagate.without_grad(self.examples({of: tensor})[of]), node, of.tracked.vague
        )
        gradient = self.new_tensor(node.result)
        self.tracker.bind(gradient, node.result)
        return gradient

    def deepcopy(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        source = args[0]
        tracked = self.value_of(source, site).requires_grad
        role: LiveRole | None = (
            "parameter" if isinstance(source, torch.nn.Parameter) else "leaf" if tracked else None
        )
        copied = self.compute(op, primitives.deepcopy, (source,), {}, site, like=_like_deepcopy, role=role)
        copied.value.tracked.copied = True
        return copied

    def overlay(self, module: torch.nn.Module, name: str, tensor: Any) -> None:
        """Set an attribute for the code that is being recorded, and for nobody else."""
        self._overlay.setdefault(
            (id(module), name), [module, name, primitives.get_attribute(module, name), None]
        )[3] = tensor
        primitives.set_attribute(module, name, tensor)

    def enter(self) -> None:
        for entry in self._overlay.values():
            module, name, _, ours = entry
            entry[2] = primitives.get_attribute(module, name)
            primitives.set_attribute(module, name, ours)

    def leave(self, for_good: bool) -> None:
        super().leave(for_good)
        self._computed = {}
        self.recording.generators.put_back()
        for module, name, real, _ in self._overlay.values():
            # With nothing there before, the user may as well find the graph-mode tensor.
            if real is not None:
                primitives.set_attribute(module, name, real)
                if for_good and not isinstance(real, Deferred):
                    self.tracker.unbind(real)


def _in_order(meta: Meta) -> bool:
    return torch.empty_strided(meta.shape, meta.stride, device="meta").is_contiguous()


def _like_deepcopy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
