"""The report on two graphs: which finding it tells, and in what words."""

from __future__ import annotations

import math
import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from nbkit.draw.chart import line_chart, sparkline
from nbkit.explain.comparison.departure import Departure, behind, unaligned_after
from nbkit.explain.comparison.gradients import GradientDeparture
from nbkit.explain.comparison.pairing import tolerance
from nbkit.explain.comparison.reasons import (
    ANOTHER_OP,
    error_text,
    gradient_reason,
    name_of,
    reasons,
    rounding_text,
)
from nbkit.explain.comparison.trials import Side, Trials, errors_along
from nbkit.explain.explanation import Explanation
from nbkit.explain.history import has_named_layer, title
from nbkit.explain.report import Report
from nbkit.explain.sketch import Sketch, sketch
from nbkit.graph.node import Kind, Node, dtype_text
from nbkit.graph.ops import Family, is_a, plain
from nbkit.graph.origin import Frame
from nbkit.observe.flow import Seen
from nbkit.replay import same_noise

_WIDTH = 100
_REASONS, _NAMES = 3, 3
# An error within this many tolerances may come from a formula that is right but unstable.
_SLIGHT = 5
_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclass
class _Finding:
    headline: str
    paragraphs: list[str]
    # The values whose lines are quoted: theirs, then ours.
    places: tuple[Seen, Seen] | None = None
    blames: bool = True
    # The chart: errors by the number of the op, and the number of the blamed op.
    subject: str = "error"
    errors: dict[int, float] = field(default_factory=dict)
    at: int | None = None


class Comparison(Report):
    """A report whose picture is the chart of the error."""

    def __init__(self, text: str, node: Node | None, drawn: Sketch | None, chart: str, spark: str) -> None:
        super().__init__(f"{text}\n\n{spark}" if spark else text, node, None, drawn)
        self._beside_chart, self._chart = text, chart

    def _repr_html_(self) -> str:
        return self._html(self._beside_chart)

    def _picture(self) -> str:
        return self._chart and f'<div style="margin-top:8px">{self._chart}</div>'


def compare(a: Side, b: Side) -> Report:
    trials, notes = Trials(a, b), []
    if _may_be_dropout(trials):
        quiet = Trials(a.without_dropout(), b.without_dropout())
        if _tells_more(trials, quiet):
            trials, notes = (
                quiet,
                ["Dropout was switched off in both, since their masks cannot be made alike."],
            )
    if trials.noise.models:
        notes.append("Both drew the same random numbers.")
    finding = _finding(trials)
    finding.paragraphs += notes
    return _report(trials, finding)


def _may_be_dropout(trials: Trials) -> bool:
    """The same seed gives the same mask only to tensors with the same layout."""
    rates = same_noise.rates(trials.a.program)
    if trials.departure is None or not rates or rates != same_noise.rates(trials.b.program):
        return False
    nodes = trials.departure.ours.node, trials.departure.theirs.node
    if all(is_a(node, Family.DROPOUT) for node in nodes) and plain(nodes[0]) != plain(nodes[1]):
        return False
    return any(same_noise.is_dropout(seen.node) for seen in trials.departure.our_strays)


def _tells_more(trials: Trials, quiet: Trials) -> bool:
    if trials.departure is None or quiet.departure is None:
        return _drop_the_same_values(trials, quiet)
    return quiet.departure.ours.value is not trials.departure.ours.value


def _drop_the_same_values(trials: Trials, quiet: Trials) -> bool:
    """False if a dropout is in another place, which no longer shows once it is switched off."""
    norms = []
    for side, flow in ((trials.a, quiet.their_flow), (trials.b, quiet.our_flow)):
        nodes = [node for node in same_noise.dropouts(side.program) if is_a(node, Family.DROPOUT)]
        values = {value for node in nodes for value in node.outputs}
        norms.append(sorted(s.contents.norm for s in flow.seen if s.value in values and s.output == 0))
    allowed = max(quiet.pairing.allowed(ours, theirs) for theirs, ours in quiet.results + quiet.updated)
    return len(norms[0]) != len(norms[1]) or all(math.isclose(*two, rel_tol=allowed) for two in zip(*norms))


def _finding(trials: Trials) -> _Finding:
    departure = trials.departure
    if departure is not None and not _follows_gradients(departure.ours):
        return _unlike_draws(trials, departure) or _values_part(trials, departure)
    if trials.gradient_departure is not None:
        return _gradients_part(trials, trials.gradient_departure)
    if departure is not None:
        return _values_part(trials, departure)
    if (recorded := trials.departure_as_recorded()) is not None:
        return _parted_when_recorded(trials, recorded)
    return _all_clear(trials)


def _follows_gradients(seen: Seen) -> bool:
    return seen.node.kind in (Kind.BACKWARD, Kind.UPDATE) or seen.value.memory < 0


def _values_part(trials: Trials, departure: Departure) -> _Finding:
    ours, theirs, pairing = departure.ours, departure.theirs, trials.pairing
    found = reasons(trials, departure)
    paragraphs = [reason.sentence for reason in found[:_REASONS]]
    if found[0].kind == ANOTHER_OP and (later := unaligned_after(pairing, departure)):
        paragraphs[-1] += (
            f" If that is on purpose, the mistake is in one of the ops from here to {title(later[-1].node)}, "
            f"at {later[-1].node.source}: they line up with none of `{trials.a.label}`."
        )
    sizes = []
    pair = pairing.pairs.get(ours)
    if pair is not None and pair.theirs is theirs and not ours.is_given and 0 < pair.error < math.inf:
        sizes.append(f"here by {error_text(pair.error)}")
    if 0 < (worst := _worst(trials)) < math.inf:
        sizes.append(f"at the end by {error_text(worst)}")
    if sizes:
        paragraphs.append(f"The values differ {', and '.join(sizes)}.")
    if 0 < worst < min(_SLIGHT * tolerance(ours, theirs), 1e-3) and found[0].kind == ANOTHER_OP:
        paragraphs[-1] += (
            f" That is little more than {rounding_text(ours, theirs)}: one form may just be less exact."
        )
    agreed = [source for seen in behind(ours, pairing.agrees) for source in seen.sources] or [ours]
    agreed = [seen for seen in agreed if pairing.agrees(seen) and not seen.of_weights]
    if agreed:
        last = max(agreed, key=lambda seen: seen.position)
        name = name_of(trials.b, last)
        if last.value.name is not None and last.value.name == ours.node.name:
            name = f"the earlier {name}"
        where = "" if last.is_given else f", from {last.node.source}"
        if not last.is_given and has_named_layer(last.node) and str(last.node.module) not in name:
            where += f", inside `{last.node.module}`"
        paragraphs.append(f"The last value on which both agree is {name}{where}.")
    headline = f"`{trials.b.label}` departs from `{trials.a.label}` at {title(ours.node)}: {found[0].kind}"
    return _with_errors(trials, _Finding(headline, paragraphs, (theirs, ours)))


def _unlike_draws(trials: Trials, departure: Departure) -> _Finding | None:
    """Dropout against the same thing written out: neither is at fault, and nothing can be compared."""
    ends = (departure.theirs, departure.our_strays), (departure.ours, departure.their_strays)
    for first, others in ends:
        drawn = [seen for seen in others if seen.node.random and not same_noise.is_dropout(seen.node)]
        balanced = same_noise.rates(trials.a.program) == same_noise.rates(trials.b.program)
        if same_noise.is_dropout(first.node) and drawn and not balanced:
            return _Finding(
                f"`{trials.a.label}` and `{trials.b.label}` cannot be compared past their random draws",
                [
                    f"They agree up to here. Then one uses `{first.node.op}` and the other draws with "
                    f"`{drawn[0].node.op}`, which give other numbers from the same seed.",
                    "Not checked: all that follows. Record both in evaluation, and compare again.",
                ],
                (departure.theirs, departure.ours),
                blames=False,
            )
    return None


def _gradients_part(trials: Trials, departure: GradientDeparture) -> _Finding:
    reason, gradients = gradient_reason(trials, departure), trials.gradients
    names = [name_of(trials.b, seen) for seen in departure.spoiled]
    more = f" and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
    finding = _Finding(
        f"The values agree, but the gradients of `{trials.b.label}` depart from those of `{trials.a.label}` "
        f"at {title(departure.ours.node)}: {reason.kind}",
        [
            f"The gradient of {name_of(trials.b, departure.value)} is the first to differ, by "
            f"{error_text(gradients.error(departure.value))}. {reason.sentence}",
            f"That changes the gradient of {', '.join(names[:_NAMES])}{more}.",
        ],
        (departure.theirs, departure.ours),
        subject="error of the gradient",
    )
    ops = [seen for seen in trials.pairing.ours if not seen.is_given]
    numbered = enumerate(ops, 1)
    finding.errors = {
        number: gradients.error(seen) for number, seen in numbered if gradients.is_comparable(seen)
    }
    finding.at = ops.index(departure.ours) + 1 if departure.ours in ops else None
    return finding


def _parted_when_recorded(trials: Trials, departure: Departure) -> _Finding:
    ours = departure.ours
    weights = [seen for seen in behind(ours, lambda s: s is not ours and not s.of_weights) if seen.is_given]
    changed = " or ".join(name_of(trials.b, seen) for seen in weights[:_NAMES]) or "a weight or an input"
    return _Finding(
        f"As recorded, `{trials.b.label}` departs from `{trials.a.label}` at {title(ours.node)}: another weight",
        [
            f"The recorded values differ here, so {changed} has changed since one of them was recorded.",
            "A graph reads its weights as they are now, and with those the two agree. "
            "To keep a graph with the weights that it had, `save` it and `load` it.",
        ],
        (departure.theirs, ours),
    )


def _all_clear(trials: Trials) -> _Finding:
    pairing, a, b = trials.pairing, trials.a.label, trials.b.label
    ends = [seen for pair in (*trials.results, *trials.updated) for seen in pair]
    worst = _worst(trials)
    how = f"to within {error_text(worst)}, which is {rounding_text(*ends)}" if worst else "exactly"
    computed = [seen for seen in pairing.ours if not seen.is_given]
    checked = [_counted(len(trials.results), "result")]
    if trials.updated:
        checked.append(f"what is left in {_counted(len(trials.updated), 'tensor')} that the run changes")
    paragraphs, unchecked = [], "other inputs"
    if trials.without_gradients:
        unchecked += f"; gradients, since {trials.without_gradients}"
    else:
        count = len(trials.gradients.checked)
        checked.append(f"the gradients of {_counted(count, 'weight or input', 'weights and inputs')}")
    dtypes = [max(side, key=lambda seen: seen.position).coarsest for side in (ends[::2], ends[1::2])]
    if dtypes[0] != dtypes[1]:
        paragraphs.append(f"`{a}` rounds to {dtype_text(dtypes[0])}, and `{b}` to {dtype_text(dtypes[1])}.")
    paragraphs += [
        f"Checked: {', and '.join(checked)}. `{a}` also computes {sum(map(pairing.agrees, computed))} of the "
        f"{_counted(len(computed), 'value')} in `{b}`.",
        f"Not checked: {unchecked}.",
    ]
    return _with_errors(trials, _Finding(f"`{b}` agrees with `{a}` {how}", paragraphs))


def _counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"


def _worst(trials: Trials) -> float:
    return max(ours.contents.error(theirs.contents) for theirs, ours in (*trials.results, *trials.updated))


def _with_errors(trials: Trials, finding: _Finding) -> _Finding:
    ops = [seen for seen in trials.pairing.ours if not seen.is_given and seen.output is not None]
    finding.errors = errors_along(trials.pairing, ops)
    for theirs, ours in trials.results:
        if ours in ops and (error := ours.contents.error(theirs.contents)) < math.inf:
            finding.errors[ops.index(ours) + 1] = error
    if finding.places and finding.places[1] in ops:
        finding.at = ops.index(finding.places[1]) + 1
    return finding


def _report(trials: Trials, finding: _Finding) -> Report:
    parts, node, drawn = [finding.headline], None, None
    if finding.places:
        parts.append("\n".join(_quotes((trials.a, trials.b), finding.places)))
    if finding.places and finding.blames:
        node = _recorded(trials.b, finding.places[1])
        drawn = sketch(trials.b.history, Explanation(finding.headline, node), stopped=False)
    wrap = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    parts.append("\n".join(map(wrap.fill, finding.paragraphs)))
    points, chart, spark = sorted(finding.errors.items()), "", ""
    if len(points) > 1 and any(finding.errors.values()):
        marks = {float(finding.at): "they part"} if finding.at else {}
        chart = line_chart(f"Relative {finding.subject}", {"error": points}, f"op of {trials.b.label}", marks)
        errors = [error for _, error in points]
        spark = f"The {finding.subject}, op by op: {error_text(errors[0])} {sparkline(errors)} {error_text(errors[-1])}"
    return Comparison("\n\n".join(parts), node, drawn, chart, spark)


def _recorded(side: Side, seen: Seen) -> Node:
    """The graph's own node, where the trial ran a copy with dropout switched off."""
    outputs = seen.node.outputs
    return side.history.program.producer.get(outputs[0], seen.node) if outputs else seen.node


def _quotes(sides: Sequence[Side], values: Sequence[Seen]) -> Iterator[str]:
    """Each side's own line, and the library's line and the module if the op is inside those."""
    label_width = max(len(side.label) for side in sides)
    frames = [[seen.node.source, *_library_line(seen.node)] for seen in values]
    width = max(len(str(frame)) for quoted in frames for frame in quoted)
    for side, seen, quoted in zip(sides, values, frames):
        for label, frame in zip((side.label, ""), quoted):
            start = f"  {label:{label_width}}  {frame!s:{width}}  "
            text = frame.text.strip()
            yield (start + text).rstrip()
            if frame is quoted[-1] and frame.columns and frame.columns[1] - frame.columns[0] < len(text):
                indent = len(start) + frame.columns[0] - (len(frame.text) - len(frame.text.lstrip()))
                yield " " * indent + "^" * (frame.columns[1] - frame.columns[0])
        if seen.node.scope is not None and has_named_layer(seen.node):
            yield f"  {'':{label_width}}  inside `{seen.node.module}` ({seen.node.scope.module.kind})"


def _library_line(node: Node) -> list[Frame]:
    """Torch's own layers are known by their names, so their lines would add nothing."""
    outside = [frame for frame in node.stack if not frame.file.startswith(_TORCH)]
    return [frame for frame in outside[-1:] if frame.library and frame is not node.source]
