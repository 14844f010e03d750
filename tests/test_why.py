"""What `%why` chooses to explain, for a name, a gradient, a tensor or nothing."""

import pytest
import torch

import nbkit

TRAINING = """\
for step in range(330):
    weight = torch.full((4, 1), abs(step - 317.0))
    loss = (net(torch.ones(4, 2)) * (weight / weight)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()"""


@pytest.fixture
def nb(nb):
    limit = nbkit.workspace().limit
    nb("%immediate_on --i-know --fresh")
    yield nb
    nbkit.workspace().limit = limit


def headline(report):
    return str(report).splitlines()[0]


@pytest.mark.parametrize("limit", [100_000, 60])
def test_a_nan_is_traced_to_its_step_after_the_weights_are_spoiled(nb, limit):
    nbkit.workspace().limit = limit
    nb("net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))")
    nb("opt = torch.optim.SGD(net.parameters(), lr=0.01)")
    nb(TRAINING)
    spread = "It spread along div -> loss. That spoiled" if limit > 60 else "That spoiled"
    lines = str(nb("%why loss")).splitlines()
    assert lines[:8] == [
        "NaN was born in `div`: 0 / 0",
        "",
        "Recorded at",
        "  #0 In[5], line 3  loss = (net(torch.ones(4, 2)) * (weight / weight)).mean()",
        "                                                     ^^^^^^^^^^^^^^^",
        "     in the loop at In[5], line 1, after 317 earlier passes through this line",
        "  weight  float32 (4, 1)  0 at [0, 0]; from In[5], line 2: weight = torch.full((4, 1), abs(step - 317.0))",
        "",
    ]
    assert " ".join(lines[8:]) == (
        f"4 of 4 elements are NaN, the first at [0, 0]. {spread} `net.0.weight`, and through it `loss`. "
        "Keep the divisor away from zero, as with `.clamp(min=1e-8)`."
    )
    assert nb("%why").node.repeat == nb("%why net.0.bias.grad").node.repeat == 317


def test_a_nan_is_not_blamed_on_an_earlier_one_that_has_nothing_to_do_with_it(nb):
    nb("toy = torch.zeros(1) / 0")
    nb("w = torch.zeros(1, requires_grad=True)\nw.sqrt().sum().backward()")
    nb("with torch.no_grad():\n    w -= w.grad\nafter = w * 0")
    assert headline(nb("%why after")) == "inf was born in the gradient of `sqrt`: sqrt(0) has no finite slope"
    assert headline(nb("%why")) == "NaN was born in `toy` (div): 0 / 0"


def test_a_finite_loss_tells_of_the_gradient_that_it_spoiled(nb):
    nb("w = torch.zeros(1, requires_grad=True)\nloss = w.sqrt().sum()\nloss.backward()")
    assert headline(nb("%why loss")) == "inf was born in the gradient of `sqrt`: sqrt(0) has no finite slope"


def test_a_handled_nan_is_explained_only_when_named(nb):
    nb("raw = torch.zeros(2) / 0\nclean = raw.nan_to_num()")
    assert nb("%why").node is None and nb("%why clean").node is None
    assert nb("%why raw").node.op == "div"


@pytest.mark.parametrize("mask", ["torch.full((2, 2), -torch.inf).triu(1)", "torch.ones(2, 2).tril().log()"])
def test_a_mask_is_not_blamed_even_when_named(nb, mask):
    nb(f"mask = {mask}")
    report = nb("%why mask")
    assert report.node is None and "Its infinities come from a mask" in str(report)


def test_a_nan_in_a_replay_is_explained_without_running_user_code(nb):
    nb("calls = []\ndef score(x):\n    calls.append(1)\n    return x.log().sum()")
    nb("x = torch.ones(2)\ntotal = score(x)")
    nb("%replay total x=torch.tensor([1.0, -2.0])")
    assert headline(nb("%why total")) == headline(nb("%why")) == "In a replay, NaN was born in `log`: log(-2)"
    assert nb["calls"] == [1]
    nb("%replay total")
    assert nb("%why").node is None


def test_a_replayed_training_step_keeps_its_first_nan(nb):
    nb("%immediate_off\nx = nbkit.placeholder('x', ('batch',))\nw = torch.ones(1, requires_grad=True)")
    nb("opt = torch.optim.SGD([w], lr=0.1)\nloss = (w * x.sqrt()).mean()")
    nb("opt.zero_grad(); loss.backward(); opt.step()\nstep = nbkit.get_graph()\n%mode off")
    for number in (1.0, -4.0, 1.0):
        nb["step"].run({"x": torch.tensor([number])}, "loss")
    assert headline(nb("%why loss")) == "In a replay, NaN was born in `sqrt`: sqrt(-4)"


def test_a_backward_failure_in_a_replay_is_traced_from_the_graph_alone(nb):
    nb("%immediate_off\nw = torch.ones(2, requires_grad=True)\nx = nbkit.placeholder('x', (2,))")
    nb("h = (w * x).tanh()\nh += 1\nh.sum().backward()\nstep = nbkit.get_graph()\n%mode off")
    with pytest.raises(nbkit.NodeError) as caught:
        nb["step"].run({"x": torch.ones(2)})
    assert "  In[4], line 2  h += 1\n                 - add_ overwrites `h`" in str(caught.value)


def test_a_healthy_value_tells_where_it_came_from(nb):
    nb("x = torch.arange(3.0)\ndoubled = x * 2\nshifted = doubled + 1")
    report = nb("%why shifted")
    assert report.node is None
    assert str(report).splitlines() == [
        "`shifted` is float32 (3,), [1, 3, 5]",
        "",
        "Recorded at",
        "  #0 In[3], line 3  shifted = doubled + 1",
        "                              ^^^^^^^^^^^",
        "  doubled  float32 (3,)  from In[3], line 2: doubled = x * 2",
        "",
        "Traced back to",
        "  In[3], line 1  x = torch.arange(3.0)",
        "                 - `x` is float32 (3,)",
        "",
        "It is computed from `x`.",
    ]
    assert str(nbkit.why(nb["shifted"])) == str(report)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("(w * 2).sum()", "`w.grad` is None: no backward pass has been recorded"),
        ("(w.detach() * v).sum().backward()", "`w.grad` is None: the backward pass did not reach `w`"),
        ("w.requires_grad_(False)", "`w.grad` is None: `w` does not require a gradient"),
        (
            "w.sum().backward(); w.grad = None",
            "`w.grad` is None: it was cleared after the last backward pass",
        ),
        ("w = w - 1; w.sum().backward()", "`w.grad` is None: `w` is the result of sub, not a leaf"),
        ("w.round().sum().backward()", "`w.grad` is float32 (2,), [0, 0]"),
    ],
)
def test_a_missing_gradient_is_explained(nb, code, expected):
    nb("w = torch.ones(2, requires_grad=True)\nv = torch.ones(2, requires_grad=True)")
    nb(code)
    report = nb("%why w.grad")
    assert headline(report) == expected and report.node is not None


def test_a_healthy_gradient_can_be_given_as_a_tensor(nb):
    nb("w = torch.ones(2, requires_grad=True)\n(w * 3).sum().backward()\n%mode off")
    report = nbkit.why(nb["w"].grad)
    assert headline(report) == "`w.grad` is float32 (2,), [3, 3]" and report.node is None


def test_a_failure_is_forgotten_once_its_cell_is_fixed(nb):
    nb.run("y = torch.ones(2) + torch.ones(3)", cell_id="a")
    assert nb("%why y") is nb("%why") and nb("%why").node.op == "add"
    nb("y = torch.ones(2) + torch.ones(2)", cell_id="a")
    assert nb("%why").node is None


def test_a_later_nan_comes_before_an_earlier_failure(nb):
    nb.run("torch.ones(2) + torch.ones(3)")
    nb("y = torch.zeros(1).log()")
    assert headline(nb("%why")) == "-inf was born in `y` (log): log(0)"


def test_several_mistakes_are_listed_and_marked(nb):
    nb("out = nn.Linear(2, 1)(torch.ones(3, 2))\nfirst = (out - torch.ones(3)).square().mean()")
    nb("second = F.binary_cross_entropy_with_logits(out.sigmoid(), torch.ones(3, 1))")
    assert str(nb("%why")).splitlines()[-1] == "Also, at In[4], line 1: sigmoid is applied twice."
    assert nb("%why second").node.name == "second"
    found = nbkit.get_graph()._drawing.mistakes
    assert list(found.values()) == ["broadcasts to every pair", "sigmoid applied twice"]


def test_bad_targets_are_refused(nb):
    assert str(nb("%why")).startswith("Nothing has been recorded.")
    nb("loss = torch.ones(1)")
    with pytest.raises(nbkit.Refusal, match=r"no value named `los`.*`loss`"):
        nbkit.why("los")
    with pytest.raises(nbkit.Refusal, match="not in the recording"):
        nbkit.why(torch.ones(1))
    with pytest.raises(TypeError, match="a variable's name or a tensor; got a float"):
        nbkit.why(1.0)
