"""Random programs of views, writes, broadcasts, draws and gradients: replays must equal eager."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import nbkit

# Every value is 3 x 3, so any two fit together. {new} is a new variable; {a} and {b} are earlier ones.
STATEMENTS = [
    "{new} = {a} + {b}",
    "{new} = ({a} * {b}).tanh()",
    "{new} = {a} - {b}[0]",
    "{new} = {a}[:, :1] * {b}.sum(0).cos()",
    "{new} = {a}.T",
    "{new} = {a}[:]",
    "{new} = {a}.detach()",
    "{new} = {a}.reshape(9).view(3, 3)",
    "{new} = {a}.contiguous()",
    "{new} = {a}.clone()",
    "{a}.mul_(-0.5)",
    "{a} += {b}.sin()",
    "{a}[1] = {b}[:, 2] * 2",
    "{a}.diagonal().zero_()",
    "{a}.data[0].add_(1)",
    "torch.add({b}.cos(), 1, out={a})",
    "{a}.normal_()",
    "{new} = {a} + torch.randn(3)",
    "{new} = torch.nn.functional.dropout({a})",
    "torch.rand(2)",
    "{new} = torch.autograd.grad(({a}.clone() * w).sin().sum(), w)[0]",
    "({a}.clone() @ w).cos().sum().backward(); {new} = w.grad.clone()",
    "w.grad = None",
]


@st.composite
def programs(draw):
    names, lines = ["x", "y"], []
    for statement in draw(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=12)):
        a, b = (draw(st.sampled_from(names)) for _ in range(2))
        lines.append(statement.format(new=f"v{len(names)}", a=a, b=b))
        if "{new}" in statement:
            names.append(f"v{len(names)}")
    return "\n".join(["y = x * 2", *lines]), names, draw(st.sampled_from(names[1:]))


def inputs(seed):
    torch.manual_seed(seed)
    return {"torch": torch, "x": torch.randn(3, 3), "w": torch.linspace(-1, 1, 9).view(3, 3).requires_grad_()}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(programs(), st.sampled_from(["immediate", "graph"]))
def test_whole_and_pruned_replays_equal_eager(program, mode):
    source, names, target = program
    eager = inputs(2)
    exec(source, eager)
    stream = torch.get_rng_state()

    nbkit.workspace().reset()
    recorded = inputs(1)
    with nbkit.mode(mode):
        exec(source + "\ngraph = nbkit.get_graph()", recorded.update(nbkit=nbkit) or recorded)
    whole = recorded["graph"]
    pruned = whole.prune(target)
    for graph, fetch in ((whole, names), (pruned, [target])):
        graph._program.lint()
        recorded["w"].grad = None
        results = graph.run({"x": inputs(2)["x"]}, fetch)
        assert_close(results, [eager[name] for name in fetch])
        if graph is whole:
            assert_close((torch.get_rng_state(), recorded["w"].grad), (stream, eager["w"].grad))
