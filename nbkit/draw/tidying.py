"""Tidying groups in favour of the model: wrappers go, and a framework's own work is put away."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from nbkit.draw.groups import Child, Group, around, span
from nbkit.draw.rolling import Roller
from nbkit.draw.runs import in_runs
from nbkit.graph.node import Kind, Node

# A library that calls one module this often is taken to do so in a loop.
_LOOPING = 3


def tidy(root: Group, ops: Sequence[Node], is_outside: Callable[[Group], bool]) -> None:
    """The groups that `is_outside` picks get no frame."""
    _Tidier(ops, is_outside).tidy(root, inside_library=False)
    # A function around the whole of a model's work, or of a script's, says nothing.
    while len(root.children) == 1 and root.groups and root.groups[0].kind == "function":
        (only,) = root.groups
        if not (any(node.scope for node in ops) or all(frame.cell is None for frame in ops[0].stack)):
            break
        root.children = only.children


class _Tidier:
    def __init__(self, ops: Sequence[Node], is_outside: Callable[[Group], bool]) -> None:
        self.ops, self.is_outside, self.roller = ops, is_outside, Roller(ops)

    def tidy(self, group: Group, inside_library: bool) -> None:
        if group.kind == "loop" and (layers := self._layers_run_through(group)):
            group.children = list(layers)
        is_library_call = group.kind == "function" and group.library
        children: list[Child] = []
        for child in group.children:
            if isinstance(child, Group):
                self.tidy(child, inside_library=is_library_call or group.kind == "module")
            children += (
                child.children if isinstance(child, Group) and self._needless(child, group) else [child]
            )
        group.children = children
        if is_library_call and self._calls_back(group):
            if inside_library:
                # It is about to be dissolved, and what is around it is arranged as a whole.
                return
            children = self._put_away(self._in_passes(children, group.title), group.title)
        elif group.kind == "loop" and (roll := self._as_training(children)):
            children = [roll]
        elif group.kind == "loop" and len(children) == 1 and isinstance(children[0], Group):
            children = children[0].children if children[0].kind == "pass" else children
        group.children = self._arranged(children)

    def _as_training(self, children: list[Child]) -> Group | None:
        passes = [child for child in children if isinstance(child, Group) and child.kind == "pass"]
        return (
            self.roller.whole_loop(passes) if passes == children and any(map(self._trains, passes)) else None
        )

    def _trains(self, group: Group) -> bool:
        return any(self.ops[position].kind is Kind.BACKWARD for position in span(group))

    def _arranged(self, children: list[Child]) -> list[Child]:
        return self.roller.in_parts(in_runs(self.roller.rolled(children), self.ops))

    def _needless(self, group: Group, parent: Group) -> bool:
        if self.is_outside(group):
            return True
        if group.kind == "loop":
            return not any(inner.kind in ("pass", "part", "roll") for inner in group.groups) or self._is_one(
                group
            )
        if group.kind == "module" and not self.is_outside(parent):
            # A library's container that is all of its owner, or that holds one roll.
            modules = [inner for inner in parent.groups if inner.kind != "function"]
            is_all = parent.kind == "module" and not parent.library and modules == [group]
            holds_one_roll = (
                parent.kind == "module" and self._is_one(group) and group.groups[0].kind == "roll"
            )
            return self._only_contains(group) and (is_all or holds_one_roll)
        if group.kind != "function":
            return False
        if self._trains(group):
            # Such as `main` and `train`: a loop's title still names its function. A framework's loop
            # shows only in its calls of the user's function, so that one stays.
            return group.library or not (parent.kind == "function" and parent.library)
        loops = [inner for inner in group.groups if inner.kind == "loop" or inner.is_rolled_loop]
        if loops and loops == group.groups and not group.library and self._calls_a_module(group):
            return True
        if group.library and self._calls_back(group):
            return parent.kind == "module" or (parent.kind == "function" and parent.library)
        return len(group.children) == 1 and (group.library or not group.groups)

    def _calls_a_module(self, group: Group) -> bool:
        return any(self.ops[position].scope is not self.ops[group.start].scope for position in span(group))

    def _is_one(self, group: Group) -> bool:
        return len(group.children) == 1 and bool(group.groups)

    def _only_contains(self, module: Group) -> bool:
        """Whether it is like a `Sequential`, which has no ops of its own."""
        return module.library and all(self.ops[at].scope is not module.scope for at in span(module))

    def _calls_back(self, function: Group) -> bool:
        """Whether a library's function calls a model or the user's code, as `generate` and `fit` do."""
        return any(not self._is_own_work(child) for child in function.groups)

    def _is_own_work(self, child: Child) -> bool:
        if isinstance(child, int):
            return self.ops[child].stack[-1].library
        if child.scope or (child.kind in ("module", "function") and not child.library):
            return False
        return all(map(self._is_own_work, child.children[: 1 if child.kind == "roll" else None]))

    def _layers_run_through(self, loop: Group) -> list[Group]:
        """The layers of `for layer in layers: x = layer(x)`, which reads best as just those."""
        calls = [child for one_pass in loop.groups for child in one_pass.children]
        layers = [call for call in calls if isinstance(call, Group) and call.kind in ("module", "function")]
        if len(layers) < len(calls) or len({layer.caller for layer in layers}) != 1:
            return []
        if all(layer.scope for layer in layers):
            modules = {layer.scope.module for layer in layers if layer.scope}
            return layers if len(modules) == len(layers) else []
        if len({layer.title for layer in layers}) == 1:
            return []
        # One expression that calls several kinds of thing: these are layers, though not torch's.
        for layer in layers:
            layer.kind = "module"
        return layers

    def _in_passes(self, children: list[Child], function: str) -> list[Child]:
        """A library's loops are not recorded, but they show in its calls of the model."""
        calls = defaultdict(list)
        for at, child in enumerate(children):
            if not self._is_own_work(child) and isinstance(child, Group):
                callee = child.scope.module if child.scope else child.title
                calls[self.ops[child.stop - 1].ambient.grad, callee].append(at)
        # A loop that trains may call the model more often to evaluate it.
        training = [starts for (grad, _), starts in calls.items() if grad and len(starts) >= _LOOPING]
        starts = max(training or calls.values(), key=len, default=[])
        if len(starts) < _LOOPING:
            return children
        # A pass ends with the code that follows the last call, or with as much of that as it ran.
        sites = [self.ops[span(child).start].site for child in children]
        closing = set(sites[starts[-1] + 1 :]).intersection(sites[starts[-2] + 1 : starts[-1]])
        ends = [
            1 + max((at for at in range(start, following) if sites[at] in closing), default=start)
            for start, following in itertools.pairwise([*starts, len(children)])
        ]
        title = f"in {function}()"
        passes = [
            around("pass", title, self._arranged(self._put_away(children[start:end], function)))
            for start, end in itertools.pairwise([starts[0], *ends])
        ]
        before, after = children[: starts[0]], children[ends[-1] :]
        if (roll := self._as_training([*passes])) is None:
            # The first call may come from other code, as when it reads a prompt.
            first = [sites[start] for start in starts].index(sites[starts[-1]])
            roll = self.roller.whole_loop(passes[first:])
            return [*before, *([*passes[:first], roll] if roll else self.roller.rolled([*passes])), *after]
        return [
            *self._aside(before, f"start of {function}()"),
            roll,
            *self._aside(after, f"end of {function}()"),
        ]

    def _aside(self, children: list[Child], title: str) -> list[Child]:
        """What a framework does around its training loop, such as checking the model, takes one box."""
        return [around("part", title, self._arranged(children), library=True)] if children else []

    def _put_away(self, children: list[Child], function: str) -> list[Child]:
        """Each stretch of a library's own work becomes one box, unless it has a hand in training."""

        def is_bookkeeping(child: Child) -> bool:
            nodes = [self.ops[position] for position in span(child)]
            trains = any(
                n.kind in (Kind.BACKWARD, Kind.UPDATE) or min(n.writes, default=0) < 0 for n in nodes
            )
            return self._is_own_work(child) and not trains

        kept: list[Child] = []
        for bookkeeping, items in itertools.groupby(children, is_bookkeeping):
            stretch = list(items)
            if bookkeeping and len(stretch) > 1:
                stretch = [around("part", f"inside {function}()", self._arranged(stretch), library=True)]
            kept += stretch
        return kept
