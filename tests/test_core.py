"""The core's own promises: graphs are frozen, observers compose, and generated code means what the reference does."""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from judge import PRELUDE, draw
from test_replay_kinds import EXACT, MLP, STEP
from torch.testing import assert_close

import nbkit
from nbkit.graph.node import Node, Value
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Trace
from nbkit.observe.values import Values
from nbkit.replay.executable import Executable
from nbkit.replay.reference import interpret
from nbkit.replay.trial import run_and_undo

TRAINING = MLP + "opt = torch.optim.Adam(net.parameters())"


def recorded(nb, setup, body):
    nb(PRELUDE + textwrap.dedent(setup))
    nb["x"] = draw(4, 1)
    nb("%immediate_on")
    nb(textwrap.dedent(body))
    nb("%mode off")
    return nbkit.get_graph()


@pytest.mark.parametrize("name", EXACT)
def test_generated_code_computes_what_the_reference_interpreter_does(nb, name):
    program = recorded(nb, *EXACT[name])._program
    fed = [node.result for node in program.inputs if node.name == "x"]
    executable = Executable(program, fed, [program.names["out"]])
    tensors = {value: draw(4, 2) for value in fed}
    out = program.names["out"]
    want = run_and_undo(program.nodes, tensors, lambda: interpret(program, tensors)[out].detach().clone())
    for observers in ((), (Observer(),)):
        (got,) = executable.trial([draw(4, 2) for _ in fed], *observers, same_draws=False)
        assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def fields(kind):
    """Every field of `Node` or `Value`: those with a default, and those that the constructor sets."""
    found = {
        name
        for name, item in vars(kind).items()
        if name[0] != "_" and not callable(item) and not hasattr(item, "__get__")
    }
    return found | set(kind.__init__.__code__.co_names) - set(inspect.getmodule(kind).__dict__)


def contents(program):
    parts = [(part, fields(type(part))) for part in (*program.nodes, *program.producer)]
    return dict(program.names), [
        [repr(getattr(part, name)) for name in sorted(names)] for part, names in parts
    ]


def test_nothing_that_is_done_with_a_graph_changes_it(nb, tmp_path):
    graph = recorded(nb, TRAINING, STEP)
    before = contents(graph._program), str(graph), [node.module for node in graph.nodes]
    nan = {"x": torch.full((4, 6), torch.nan)}
    graph.steps(nan), graph.run(nan, trial=True), nbkit.why()
    with pytest.raises(nbkit.NodeError):
        graph.run({"x": torch.ones(4, 2)})
    graph.prune("out").simplify().for_eval().to_python(), graph.to_dot(), graph.save(tmp_path / "g.nbkit")
    nb("%immediate_on\nrenamed, model = out, nn.Sequential(net)\ndel out, net\nagain = model(x)")
    nbkit.get_graph()
    assert (contents(graph._program), str(graph), [node.module for node in graph.nodes]) == before


def test_the_architecture_page_shows_the_reference_interpreter_and_an_observer_that_works(capsys):
    page = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    interpreter, observer, printed = re.findall(r"```\w+\n(.*?)```", page, re.S)[1:]
    assert interpreter == inspect.getsource(interpret)
    exec(observer, {"__name__": "__main__"})
    assert capsys.readouterr().out == printed


class Doubling(Observer):
    def wants(self, node):
        return node.op == "sin"

    def after(self, node, result):
        return result * 2


def test_observers_compose_and_see_only_the_nodes_that_they_want():
    graph = nbkit.trace(lambda x: x.sin() + 1, torch.zeros(2))
    x, sine, total = (node.result for node in graph.nodes)
    trace = Trace()
    (got,) = Executable(graph._program, [x], [total]).run([torch.ones(2)], Values(trace, [sine]), Doubling())
    assert_close(got, torch.ones(2).sin() * 2 + 1)
    assert_close(trace.tensor(sine), torch.ones(2).sin() * 2)
    assert [node.op for node in trace.ran] == ["sin"]


def test_an_observer_follows_the_backward_pass_op_by_op():
    class Following(Observer):
        follows_backward = True

        def after_derivative(self, derivative, incoming, outgoing):
            seen.append((derivative.node.op, incoming[0].item(), outgoing[0].item()))

    seen = []
    graph = nbkit.trace(lambda x: (x * 3).square().backward(), torch.ones((), requires_grad=True))
    Executable(graph._program, [], []).trial([], Following())
    assert seen == [("square", 1, 6), ("mul", 6, 18)]


# A field that is not listed here must be read by `save`, and by the exports. Each of these says why it need not be.
NOT_SAVED = {
    "tracked": "the recorder's own slot",
    "versions": "only while graph mode computes a value on demand",
    "declared": "only while recording",
    "reason": "a node that has one is refused",
    "sends": "no function that does is on the allow-list",
}
NOT_EXPORTED = {
    **NOT_SAVED,
    **dict.fromkeys("site repeat scope failed_name deferred quiet label contiguous".split(), "only shown"),
    **dict.fromkeys("dtype device requires_grad".split(), "the exported code works it out as it runs"),
    **dict.fromkeys("draws random".split(), "for trials"),
    **dict.fromkeys("optional resets placeholder touches".split(), "for pruning, which is over by then"),
}


@pytest.mark.parametrize(
    ("folder", "exempt"), [("store", NOT_SAVED), ("export", NOT_EXPORTED)], ids=["save", "export"]
)
def test_no_field_of_a_node_is_forgotten(nb, monkeypatch, tmp_path, folder, exempt):
    graph = recorded(nb, MLP, "y = net(x)\ny[0] = 0\nout = y * y.sum().item() * torch.ones(2)")
    read, shared = set(), ("nbkit.store.portable.", "nbkit.replay.codegen.with_ambients")

    def spy(self, name):
        caller = sys._getframe(1)
        if f"{caller.f_globals['__name__']}.{caller.f_code.co_name}".startswith(
            (f"nbkit.{folder}.", *shared)
        ):
            read.add(name)
        return object.__getattribute__(self, name)

    for kind in (Node, Value):
        monkeypatch.setattr(kind, "__getattribute__", spy, raising=False)
    graph.save(tmp_path / "g.nbkit") if folder == "store" else (graph.to_python(), graph.to_fx())
    monkeypatch.undo()
    known = fields(Node) | fields(Value)
    assert known - read - exempt.keys() == set()
    assert exempt.keys() <= known
