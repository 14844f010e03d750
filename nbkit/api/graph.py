"""`Graph`: what a user can do with a program."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from nbkit.api import workspaces
from nbkit.api.steps import Step, stepped, steps_of
from nbkit.api.targets import Target, pruned
from nbkit.api.training import fit
from nbkit.api.workspaces import own_work
from nbkit.explain.report import Incident
from nbkit.graph import passes, training
from nbkit.graph.listing import listing
from nbkit.graph.node import Node
from nbkit.graph.program import Program
from nbkit.graph.startup import startup_for
from nbkit.graph.structure import leaves
from nbkit.observe.trace import Stopped, Trace
from nbkit.record import modes
from nbkit.record.recorder import active
from nbkit.replay.executable import Executable
from nbkit.replay.guards import Assumed
from nbkit.replay.lean import Lean
from nbkit.replay.replayer import Replayer

if TYPE_CHECKING:
    from nbkit.api.drawing import Drawing
    from nbkit.explain.cost_table import CostTable


class Graph:
    """A recording that can be drawn, replayed and saved. It never changes.

    >>> import nbkit
    >>> graph = nbkit.trace(lambda x: (x * 2).relu(), torch.zeros(2))
    >>> graph(torch.tensor([-1.0, 3.0]))
    tensor([0., 6.])
    """

    # For a loaded graph that ends in a failure: the replayer that runs into it again.
    _failing: Replayer | None = None

    def __init__(self, program: Program, trace: Trace, kind: type[Executable] = Lean) -> None:
        # The trace is what the recorder saw.
        self._program, self._trace = program, trace
        self._replayer = Replayer(program, kind)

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
        assume: bool = False,
    ) -> Any:
        """Replay with the values in `feed`. A trial repeats the recorded draws and changes nothing.

        `fetch` is a name for a tensor, a list of names for a list, or None for a dict of the named results.
        With `assume` it goes past the guards that fail, and warns once.
        """
        __tracebackhide__ = True
        replayer = self._failing if self._failing and fetch is None else self._replayer
        if not assume:
            return self._replay(replayer.run, feed, fetch, trial)
        results = self._replay(replayer.run, feed, fetch, trial, assumed := Assumed())
        assumed.warn()
        return results

    def __call__(self, *inputs: Any) -> Any:
        """Replay a traced call, and return what the function returns."""
        __tracebackhide__ = True
        return self._replay(self._replayer.call, inputs)

    def _replay(self, run: Callable[..., Any], given: object, *options: object) -> Any:
        """Like `own_work`, which would take as long as a few small ops do."""
        __tracebackhide__ = True
        if active() is not None:
            # A replay is not recorded, so its results are inputs that cannot follow what it was given.
            workspaces.recording_of().tracker.expose(leaves(given, torch.Tensor))
            with modes.paused():
                return self._replay(run, given, *options)
        incidents = workspaces.current()._incidents
        try:
            results = run(given, *options)
        except Stopped as stop:
            raise incidents.error_for(stop.failure) from stop.__cause__
        spoiled = self._replayer.spoiled
        incidents.replay = spoiled and Incident(*spoiled)
        return results

    def fit(
        self,
        batches: Iterable[object],
        epochs: int = 1,
        fetch: str | Sequence[str] | None = None,
        workers: int = 1,
        assume: bool = False,
    ) -> Any:
        """Run on each batch, with a progress bar. Returns what is fetched, stacked, one row a step.

        A batch is a dict by name, or a tuple as the recorded loop's loader gave it. Several `workers`
        are processes that share the batches and average their gradients.
        """
        __tracebackhide__ = True
        return fit(self._replayer, batches, epochs, fetch, workers, assume)

    def prune(self, *targets: Target) -> Graph:
        """The graph of what these names or tensors depend on. It reads state as it is when it runs."""
        if not targets:
            raise TypeError("`prune` needs at least one name or tensor.")
        return Graph(pruned(self._program, targets), self._trace)

    def for_eval(self) -> Graph:
        """The forward pass alone, with dropout and batch norm as in evaluation."""
        return Graph(training.for_eval(self._program), self._trace)

    def simplify(self, fold: bool = True, merge: bool = True) -> Graph:
        """The same results from fewer nodes: `fold` computes constants now, and `merge` repeated work once.

        >>> import nbkit
        >>> graph = nbkit.trace(lambda x: x.sin() * x.sin() + torch.ones(2).exp(), torch.zeros(2))
        >>> [node.op for node in graph.simplify().nodes]
        ['input', 'sin', 'mul', 'constant', 'add']
        """
        program = self._program
        with own_work():
            if fold:
                program = passes.fold_constants(
                    program, lambda part, values: Executable(part, (), values).trial(())
                )
            return Graph(passes.merge_repeats(program) if merge else program, self._trace)

    def compile(self) -> Graph:
        """This graph, run through `torch.compile`. The first run with each shape takes seconds."""
        from nbkit.replay.compiled import Compiled, check_compiler

        with modes.paused():
            check_compiler(self._program)
            return Graph(self._program, self._trace, Compiled)

    @cached_property
    def startup(self) -> Graph:
        """The graph that makes this graph's state. Running it initialises that state again, in place."""
        program = self._program
        if program.startup is None:
            return self
        state = [value for value in program.producer if program.is_state(value)]
        return Graph(startup_for(program, state), self._trace)

    def steps(self, feed: Mapping[str, Any] | None = None) -> list[Step]:
        """Make a trial one node at a time, and return a list of the steps with their values."""
        return steps_of(self._program, *stepped(self._replayer, feed or {}))

    def cost(self, feed: Mapping[str, Any] | None = None, by: str = "line") -> CostTable:
        """Time, FLOPs and memory by "line", "module" or "op". A graph with no values is not run."""
        __tracebackhide__ = True
        from nbkit.api.measure import cost

        return cost(self._replayer, feed, by)

    def to_dot(self, **options: Any) -> Any:
        """The picture as a `graphviz.Digraph`. The options are those of `draw`."""
        return self._drawing.to_dot(**options)

    def draw(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the picture to an .svg, .png, .pdf, .dot or .html file."""
        self._drawing.to_file(path, **options)

    def explore(self, feed: Mapping[str, Any] | None = None) -> Any:
        """An interactive widget: fold, search, inspect nodes and step through a trial."""
        from nbkit.notebook.explorer import Explorer

        with modes.paused():
            return Explorer(self._drawing, feed or {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, its startup and a copy of its state to one file, for `nbkit.load`."""
        from nbkit.store import saving

        with own_work():
            saving.save(self._program, path)

    def to_python(self) -> str:
        """The source of a readable module that needs only torch."""
        from nbkit.export import to_python

        with own_work():
            return to_python(self._program)

    def to_fx(self) -> Any:
        """The graph as a `torch.fx.GraphModule`."""
        from nbkit.export import to_fx

        with own_work():
            return to_fx(self._program)

    @cached_property
    def _drawing(self) -> Drawing:
        from nbkit.api.drawing import Drawing

        return Drawing(self._replayer, self._trace)

    def _repr_mimebundle_(self, **ignored: Any) -> Any:
        return self._drawing.mimebundle()

    def __str__(self) -> str:
        return listing(self._program)

    __repr__ = __str__
