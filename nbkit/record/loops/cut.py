"""From a recording to the program of one training step.

`passes` parts the latest loop into steps, `compare` lays one beside the others, `batch` finds what it
is given, `select` what it has to run, and `numbers` lets it take each size of batch that the loop had.
`outside` gives it the values that it does not make, and `remarks` says where it departs from the loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from nbkit.graph.depend import dependencies, descendants
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program, with_inputs
from nbkit.graph.step import LoopStep
from nbkit.graph.training import required_flags
from nbkit.record.loops.batch import Batches
from nbkit.record.loops.compare import Comparison
from nbkit.record.loops.numbers import Numbers
from nbkit.record.loops.outside import Outside
from nbkit.record.loops.passes import (
    Steps,
    Stretch,
    Training,
    differentiates,
    latest_loops,
    place_of,
    ran,
    steps_optimizer,
)
from nbkit.record.loops.remarks import flushes, remarks
from nbkit.record.loops.scaler import scaled_steps, skipping
from nbkit.record.loops.select import Selection, changed_by_hand
from nbkit.record.recording import Recording
from nbkit.source.loops import loops_around

# Takes the program of a whole pass, logging included, and returns it with the values that are wanted too.
Finder = Callable[[Program], tuple[Program, Sequence[Value]]]


def step_of(
    recording: Recording, number: int = -1, find: Finder | None = None, cells: Sequence[int] | None = None
) -> Program:
    """Step `number` of the latest training loop in the recording, or in some of its cells."""
    training = Training(recording.program(cells, repeated=True))
    steps = next(filter(_trains, latest_loops(training, recording.handed)), None)
    if steps is not None and (
        passing := _made_in_each_pass(training, steps) | _leaves_in_batches(recording, steps)
    ):
        training = Training(recording.program(cells, repeated=True, passing=passing))
        steps = next(filter(_trains, latest_loops(training, recording.handed)), None)
    if steps is not None:
        return _Cut(recording, steps, _chosen(steps, number)).program(find)
    if training.gradients:
        raise Refusal(
            f"The recording has no whole training step: no update follows the backward pass at\n"
            f"  {training.gradients[-1].site.quote()}\nRun the loop for one whole step at least."
        )
    raise Refusal(
        "The recording has no training loop: nothing in it computes a gradient or updates a tensor in a loop.\n"
        "Run the loop after `%immediate_on`, or leave `step` out to get all that is recorded."
    )


def _trains(steps: Steps) -> bool:
    """A loop that only computes gradients, for a saliency map say, is no training loop."""
    step = steps.held[steps.last]
    if any(map(step.training.updates, step.body)):
        return True
    if not step.training.gradients:
        return bool(changed_by_hand(Comparison(steps, step)))
    results = [value for node in step.body if differentiates(node) for value in node.outputs]
    results += [value for node in step.body for value in node.outputs if value.memory < 0]
    return not descendants(step.body, results).keys().isdisjoint(Comparison(steps, step).handed_on.values())


def _made_in_each_pass(training: Training, steps: Steps) -> set[int]:
    """The leaves and layers that the loop's body makes again and again. They look like state, and are none."""
    startup = training.program.startup
    made: dict[int, list[Value]] = defaultdict(list)
    for node in startup.nodes if startup else ():
        if ran(node) and steps.loop.syntax is not None and steps.loop.holds(place_of(node)):
            # Switching `requires_grad` off and on again makes nothing new.
            old = {value.memory for value in node.inputs if value.is_weight}
            made[training.line(node)] += [
                value
                for value in node.outputs
                if value.live and value.live.created and value.memory not in old
            ]
    enough = len(steps.held) if len(steps.held) > 1 else 0
    passing = {v.memory for values in made.values() if len(values) >= enough for v in values}
    for node in filter(steps_optimizer, steps.held[-1].body):
        if not passing.isdisjoint(node.writes):
            raise Refusal(
                f"Each pass makes a new optimizer, or new weights for it, which a step cannot:\n  {node.site.quote()}\n"
                "Make them before the loop, or update by hand."
            )
    return passing


def _leaves_in_batches(recording: Recording, steps: Steps) -> set[int]:
    """A batch that requires a gradient, for an adversarial attack say, looks like a weight and is none."""
    training = steps.rest.training
    batches = (batch for step in steps.held for node in step.backward for batch in recording.handed.of(node))
    given = {
        item.tracked
        for batch in batches
        if batch.source is steps.loop.syntax or isinstance(batch.source, int)
        for item in batch.items
    }
    found = {
        v.memory for v in training.program.producer if v.tracked in given and v.live and v.live.role == "leaf"
    }
    return found.difference(*(node.writes for node in training.nodes if found and training.updates(node)))


def _chosen(steps: Steps, number: int) -> Stretch:
    position = steps.last + 1 + number if number < 0 else number - steps.first
    if 0 <= position < len(steps.held):
        return steps.held[position]
    last = steps.first + len(steps.held) - 1
    gone = steps.first and position < 0 and (number >= 0 or -position <= steps.first)
    raise Refusal(
        f"Step {number} {'has been forgotten' if gone else 'is not among those of the loop'}: the recording "
        f"holds steps {steps.first} to {last} of\n  {steps.held[-1].body[-1].site.quote()}\n"
        + (
            "Take one of those, or raise `nbkit.workspace().limit` and record again."
            if gone
            else "Take one of those."
        )
    )


class _Cut:
    def __init__(self, recording: Recording, steps: Steps, step: Stretch) -> None:
        self.recording, self.steps, self.step = recording, steps, step
        self.whole = step.training.program
        self.comparison = Comparison(steps, step)
        self.nodes = self._candidates()
        self.scaled = dict(scaled_steps(self.nodes))
        self.nodes = [node for node in self.nodes if not any(node in reads for reads in self.scaled.values())]
        self.batches = Batches(self.comparison, self.nodes, recording.handed)

    def _candidates(self) -> list[Node]:
        """The loop's body, and what an outer loop does for each step: it may count the labels, say."""
        step, loop, body = self.step, self.steps.loop, set(self.step.body)
        outer = [other for other in loops_around(place_of(step.body[-1]))[1:] if other != loop]
        between = [
            node
            for node in step.nodes
            if not loop.holds(place_of(node)) and any(other.holds(place_of(node)) for other in outer)
        ]
        if self.comparison.others:
            body.update(filter(self.comparison.is_regular, between))
        else:
            batches = [batch for node in step.backward for batch in self.recording.handed.of(node)]
            loaded = {
                item.tracked for batch in batches if isinstance(batch.source, int) for item in batch.items
            }
            reached = descendants(
                between, [v for node in between for v in node.inputs if v.tracked in loaded]
            )
            body.update(dependencies(between, reached))
        return [node for node in step.nodes if node in body]

    def program(self, find: Finder | None) -> Program:
        targets: Sequence[Value] = ()
        asked: dict[str, Value] = {}
        if find is not None:
            found, targets = find(self._named(self.whole.keeping(self.nodes)))
            self.nodes = [node for node in found.nodes if ran(node)]
            asked = {name: value for name, value in found.names.items() if value in targets}
        given = self.batches.given
        selection = Selection(self.comparison, self.nodes, given)
        outside = Outside(self.recording, self.comparison)
        flags = [read.inputs[0] for reads in self.scaled.values() for read in reads]
        selection.grow([*targets, *flags], outside.is_left)
        kept = selection.with_draws()
        made = {value for node in kept for value in node.outputs}
        used = [*(value for node in kept for value in node.inputs), *selection.carried.values(), *targets]
        inputs = [
            value for value in dict.fromkeys(used) if value not in made and value not in selection.carried
        ]
        fields, by_order = self.batches.fields(selection.kept, inputs)
        batch = [field.value for field in fields if not field.drawn]
        numbers = Numbers(self.comparison, [node for node in kept if node in self.step.part], batch)
        general = numbers.generalised()
        general |= {node: [skipping(node, reads)] for node, reads in self.scaled.items()}

        first, last = outside.carrying(selection.carried)
        sources = outside.sources(inputs, batch)
        nodes = [*first, *(new for node in kept for new in general.get(node, [node])), *last]
        alone = [
            sources[value]
            for value in targets
            if value in sources and not any(value in n.inputs for n in nodes)
        ]
        complete = (*alone, *with_inputs([*outside.recomputed, *nodes], sources))
        silent = {general.get(node, [node])[-1] for node in set(kept).difference(selection.kept)}
        said = remarks(self.comparison, numbers, kept, selection.carried)
        program = self.whole.but(
            nodes=complete,
            state=self.whole.state | outside.state,
            silent=frozenset(silent),
            targets=tuple(targets),
            flags=required_flags(complete),
            incomplete=None,
            step=LoopStep(tuple(fields), by_order, flushes(self.comparison), tuple(said)),
        )
        program = self._named(program)
        program = program.but(names={**program.names, **asked})
        renamed = {value: name for value, name in self.batches.names.items() if value in program.producer}
        return program.renamed({value: name for value, name in renamed.items() if value.name != name})

    def _named(self, program: Program) -> Program:
        """The names are the variables of the loop's own function, as they were in this pass."""
        depth = len(self.steps.loop.callers)
        names = {name: value for name, value in self.whole.names.items() if program.is_state(value)}
        for node in program.nodes:
            code_frames = place_of(node).code_frames if node in self.step.part else ()
            own = (
                node.kind is Kind.INPUT or len(code_frames) <= depth + 1 or node.source.function == "<module>"
            )
            own = own or not any(
                v.name and not frame.source.library
                for v in node.outputs
                for frame in code_frames[depth + 1 :]
            )
            for value in node.outputs if own and not node.quiet else ():
                if (name := self.batches.names.get(value, value.name)) and value.memory > 0:
                    names[name] = value
        names |= {name: value for name, value in self.whole.names.items() if value in program.producer}
        losses = [node.inputs[0] for node in program.nodes if node.kind is Kind.BACKWARD]
        # A framework's loss is in no variable of the user's.
        if losses and "loss" not in names:
            called = [value for value in program.producer if value.name == "loss"]
            names["loss"] = (called or losses)[-1]
        return program.but(names={name: value for name, value in names.items() if value in program.producer})
