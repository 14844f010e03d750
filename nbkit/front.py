"""`Graph`: the user's front over a program, and the functions that give one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from nbkit.explain.report import Report
from nbkit.graph import passes, training
from nbkit.graph.errors import Refusal
from nbkit.graph.listing import listing
from nbkit.graph.node import Node, Value
from nbkit.graph.program import Program
from nbkit.graph.prune import prune
from nbkit.graph.startup import startup_for
from nbkit.graph.structure import leaves
from nbkit.record import deferred, modes, realize, tracing, workspaces
from nbkit.record.graph_mode import Unapplied
from nbkit.record.recording import Recording
from nbkit.replay.plan import Plan
from nbkit.replay.replayer import Replayer

Target = str | torch.Tensor


class Graph:
    """A recording that can be drawn, replayed and saved. It never changes.

    >>> import torch
    >>> graph = trace(lambda x: (x * 2).relu(), torch.zeros(2))
    >>> graph(torch.tensor([-1.0, 3.0]))
    tensor([0., 6.])
    """

    __module__ = "nbkit"

    def __init__(self, program: Program, replayer: type[Replayer] = Replayer) -> None:
        self._program = program
        self._replayer = replayer(program)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes in the order that they run: inputs, state and ops."""
        return self._program.shown

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes of the inputs and placeholders."""
        return self._program.inputs

    def run(
        self,
        feed: Mapping[str, Any] | None = None,
        fetch: str | Sequence[str] | None = None,
        trial: bool = False,
    ) -> Any:
        """Replay with the values in `feed`. A trial repeats the recorded draws and changes nothing.

        `fetch` is a name for a tensor, a list of names for a list, or None for a dict of the named results.
        """
        __tracebackhide__ = True
        if modes.state.patches is None:
            return self._replayer.run(feed, fetch, trial)
        with _out_of_sight(feed):
            return self._replayer.run(feed, fetch, trial)

    def __call__(self, *inputs: Any) -> Any:
        """Replay a traced call, and return what the function returns."""
        __tracebackhide__ = True
        if modes.state.patches is None:
            return self._replayer.call(inputs)
        with _out_of_sight(inputs):
            return self._replayer.call(inputs)

    def prune(self, *targets: Target) -> Graph:
        """The graph of what these names or tensors depend on. It reads state as it is when it runs."""
        if not targets:
            raise TypeError("`prune` needs at least one name or tensor.")
        return Graph(_pruned(self._program, targets))

    def for_eval(self) -> Graph:
        """The forward pass alone, with dropout and batch norm as in evaluation."""
        return Graph(training.for_eval(self._program))

    def simplify(self, fold: bool = True, merge: bool = True) -> Graph:
        """The same results from fewer nodes: `fold` computes constants now, and `merge` repeated work once.

        >>> graph = trace(lambda x: x.sin() * x.sin() + torch.ones(2).exp(), torch.zeros(2))
        >>> [node.op for node in graph.simplify().nodes]
        ['input', 'sin', 'mul', 'constant', 'add']
        """
        program = self._program
        with modes.paused():
            if fold:
                program = passes.fold_constants(
                    program, lambda part, values: Plan(part, (), values).trial(())
                )
            return Graph(passes.merge_repeats(program) if merge else program)

    def compile(self) -> Graph:
        """This graph, run through `torch.compile`. The first run with each shape takes seconds."""
        from nbkit.replay.compiled import CompiledReplayer

        with modes.paused():
            return Graph(self._program, CompiledReplayer)

    @cached_property
    def startup(self) -> Graph:
        """The graph that makes this graph's state. Running it initialises that state again, in place."""
        program = self._program
        if program.startup is None:
            return self
        return Graph(startup_for(program, [value for value in program.producer if program.is_state(value)]))

    def steps(self, feed: Mapping[str, Any] | None = None) -> Any:
        """Make a trial one node at a time, and return a list of the steps with their values."""
        from nbkit.replay.steps import steps

        with modes.paused():
            return steps(self._replayer, feed or {})

    def to_dot(self, **options: Any) -> Any:
        """The picture as a `graphviz.Digraph`. The options are those of `draw`."""
        from nbkit import draw

        with modes.paused():
            return draw.to_dot(self._program, self._marks, **options)

    def draw(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the picture to an .svg, .png, .pdf, .dot or .html file."""
        from nbkit import draw

        with modes.paused():
            draw.to_file(self._program, self._marks, path, **options)

    def explore(self, feed: Mapping[str, Any] | None = None) -> Any:
        """An interactive widget: fold, search, inspect nodes and step through a trial."""
        from nbkit.notebook.explorer import explore

        with modes.paused():
            return explore(self, feed or {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, its startup and a copy of its state to one file, for `nbkit.load`."""
        from nbkit.store import saving

        with modes.paused():
            saving.save(self._program, path)

    def to_python(self) -> str:
        """The source of a readable module that needs only torch."""
        from nbkit.export import to_python

        with modes.paused():
            return to_python(self._program)

    def to_fx(self) -> Any:
        """The graph as a `torch.fx.GraphModule`."""
        from nbkit.export import to_fx

        with modes.paused():
            return to_fx(self._program)

    @cached_property
    def _marks(self) -> Mapping[Node, str]:
        from nbkit.explain.mistakes import marks

        return marks(self._program)

    def _repr_mimebundle_(self, **ignored: Any) -> Any:
        from nbkit import draw

        with modes.paused():
            return draw.mimebundle(self._program, self._marks)

    def __str__(self) -> str:
        return listing(self._program)

    __repr__ = __str__


def get_graph(*targets: Target, cells: int | Iterable[int] | None = None) -> Graph:
    """The recording, or the part that `cells` made, pruned to `targets` if there are any."""
    numbers = None if cells is None else [cells] if isinstance(cells, int) else list(cells)
    if numbers is not None and not (numbers and all(type(number) is int for number in numbers)):
        raise TypeError(
            f"`cells` takes the numbers of cells, like [3, 4] for In[3] and In[4]; got {cells!r}."
        )
    with modes.paused():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        also = [v for target in targets if numbers is None and (v := _recorded(recording, target))]
        program = recording.program(numbers, also)
        return Graph(_pruned(program, targets) if targets else program)


def trace(fn: Callable[..., Any], *inputs: Any, mode: str = "immediate") -> Graph:
    """The graph of one call of a function or module. Call it to replay."""
    __tracebackhide__ = True
    return Graph(tracing.trace(fn, inputs, mode))


def why(target: Target | None = None) -> Report:
    """Explain a value, or else the last failure, the first NaN or a likely mistake.

    >>> import torch, nbkit
    >>> with nbkit.workspace("doubts"), nbkit.mode("immediate"):
    ...     ratio = torch.zeros(2) / 0
    ...     report = why("ratio")
    >>> str(report).splitlines()[0]
    'NaN was born in `ratio` (div): 0 / 0'
    """
    from nbkit import asking

    return asking.why(target)


def load(path: str | os.PathLike[str]) -> Graph:
    """A graph that `Graph.save` wrote. It owns its state, and loading runs no code from the file."""
    from nbkit.store import saving

    with modes.paused():
        return Graph(saving.load(path))


def fetch(name: str) -> torch.Tensor:
    """The recorded value that has this name. One from graph mode is computed, if it can be."""
    with modes.paused():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        if name.endswith(".grad") and name not in recording.tracker.names:
            gradient = fetch(name.removesuffix(".grad")).grad
            return get_graph(name).run(fetch=name, trial=True) if gradient is None else gradient
        value = recording.tracker.names.get(name) or recording.program().find(name)
        if value.memory not in recording.note(Unapplied).written:
            tensor = value.ref() if value.ref() is not None else value.peek()
            if tensor is not None and value.placeholder is None:
                deferred.make_real(tensor)
                return tensor
        return realize.evaluate(recording, [value], None)[0]


def _out_of_sight(given: Any) -> Any:
    """A replay is not recorded, so its results are inputs that cannot follow what it was `given`."""
    workspaces.recording_of().tracker.expose(leaves(given, torch.Tensor))
    return modes.paused()


def _recorded(recording: Recording, target: Target) -> Value | None:
    return recording.tracker.names.get(target) if isinstance(target, str) else recording.tracker.known(target)


def _pruned(program: Program, targets: Sequence[Target]) -> Program:
    names: dict[str, Value] = {}
    for target in targets:
        if isinstance(target, torch.Tensor):
            value, suffix = _holding(program, target)
            name = next((name for name, named in program.names.items() if named is value), None)
            if name is None:
                name = (
                    value.name if value.name and value.name not in program.names else f"output_{len(names)}"
                )
                name = name.removesuffix("_0") if len(targets) == 1 else name
                program = program.but(names={**program.names, name: value})
            target = name + suffix
        elif not isinstance(target, str):
            raise TypeError(f"A target is a variable's name or a tensor; got a {type(target).__name__}.")
        program = program.with_gradients([target])
        names[target] = program.find(target)
    return prune(program.but(names={**program.names, **names}), list(dict.fromkeys(names.values())))


def _holding(program: Program, tensor: torch.Tensor) -> tuple[Value, str]:
    """The latest value that is this tensor, or whose gradient it is."""
    values = list(program.producer)[::-1]
    if value := next((v for v in values if v.ref() is tensor or (v.live and v.live.get() is tensor)), None):
        return value, ""
    for value in values:
        held = value.peek()
        if value.live is not None and held is not None and held.is_leaf and held.grad is tensor:
            return value, ".grad"
    raise Refusal("That tensor is not in the recording. Was it made in mode `off`, or in another workspace?")
