"""Which failure `%why` tells of, how a report is shown, and handing a failure to someone else."""

import re

import pytest
import torch

import nbkit


@pytest.fixture
def nb(nb):
    nb("%immediate_on --i-know --fresh")
    return nb


def headline(report):
    return str(report).splitlines()[0]


def test_a_failed_assert_is_a_failure(nb):
    nb("a = torch.arange(3.0)")
    nb.run("assert a.sum() > 5, 'too small'", cell_id="check")
    assert str(nb("%why")).splitlines() == [
        "AssertionError at In[4], line 1: too small",
        "",
        "Recorded at",
        "  #0 In[4], line 1  assert a.sum() > 5, 'too small'",
        "                           ^^^^^^^^^^^",
        "  a  float32 (3,)  [0, 1, 2]; from In[3], line 1: a = torch.arange(3.0)",
    ]
    assert "<img" in nb("%why")._repr_html_()
    nb("pass", cell_id="check")
    assert nb("%why").node is None


def test_nbkits_own_answers_and_interrupts_are_no_failures(nb):
    nb("a = torch.ones(1)")
    for source in ("nbkit.why(1.0)", "nbkit.fetch('b')", "%why --nonsense", "raise KeyboardInterrupt"):
        assert not nb.run(source).success
    assert nb("%why").node is None


def test_an_earlier_cell_that_still_fails_is_not_forgotten(nb):
    nb.run("torch.ones(2) + torch.ones(3)", cell_id="first")
    nb.run("torch.ones(2) @ torch.ones(3)", cell_id="second")
    assert str(nbkit.why()).splitlines()[-1] == "Also: In[3] failed, and did not run again."
    nb("torch.ones(2) @ torch.ones(2)", cell_id="second")
    assert nb("%why").node.op == "add"


def test_an_old_failure_is_told_as_old(nb):
    nb.run("torch.ones(2) + torch.ones(3)")
    for count in range(15):
        nb(f"a = torch.ones({count})")
    assert headline(nb("%why")) == "Nothing new is wrong. In[3] failed 16 cells ago, and has not run since:"


def test_a_failure_is_over_once_its_variable_is_assigned(nb):
    nb.run("c = torch.ones(2) + torch.ones(3)")
    nb("c = torch.ones(2) + torch.ones(2)")
    assert nb("%why").node is None


def test_a_name_and_no_name_agree_after_a_diverged_cell_runs_again(nb):
    nb("x = torch.linspace(0, 100, 8)[:, None]; line = nn.Linear(1, 1)")
    for rate in (0.1, 1e-5):
        step = "opt.zero_grad(); loss = F.mse_loss(line(x), x); loss.backward(); opt.step()"
        nb(
            f"opt = torch.optim.SGD(line.parameters(), lr={rate})\nfor _ in range(30): {step}",
            cell_id="train",
        )
    assert (
        headline(nb("%why loss"))
        == headline(nb("%why"))
        == "NaN came in with `line.weight`, and reached `line` (linear)"
    )
    assert "an earlier run has spoiled it" in str(nb("%why loss"))


@pytest.mark.parametrize(
    ("first", "then", "edit", "told"),
    [
        (
            "b = torch.ones(2)",
            "c = b * 2",
            "b = torch.zeros(2)",
            "`c` is out of date: it comes from the old `b`",
        ),
        (
            "b = torch.ones(2)",
            "b + torch.ones(3)",
            "b = torch.ones(3)",
            "This is out of date: `b` was made anew in In[5]",
        ),
        (
            "def f(x): return x / 0",
            "c = f(torch.zeros(1))",
            "def f(x): return x",
            "This is out of date: `f` was edited in In[5]",
        ),
    ],
)
def test_outdated_code_is_marked_with_the_cell_to_run_again(nb, first, then, edit, told):
    nb(first, cell_id="first")
    nb.run(then, cell_id="then")
    nb(edit, cell_id="first")
    assert str(nbkit.why()).splitlines()[-1] == f"{told}; run In[4] again."
    nb(then, cell_id="then")
    assert nbkit.why().node is None and "out of date" not in str(nbkit.why())


def test_a_model_of_an_edited_class_is_out_of_date(nb):
    source = "class Net(nn.Module):\n    def forward(self, x): return x / {}"
    nb(source.format(0), cell_id="class")
    nb("net = Net()")
    nb(source.format(2), cell_id="class")
    nb("out = net(torch.zeros(1))")
    assert str(nb("%why out")).endswith("it still runs the `Net` from before In[5]; make the model again.")


def test_a_replay_with_fewer_samples_asks_for_the_targets_too(nb):
    nb("x, y = torch.ones(8, 2), torch.zeros(8).long()\nloss = F.cross_entropy(x * 2, y)")
    assert "`y` still has its 8 rows. Feed it too, with 3." in str(
        nb.run("%replay loss x=x[:3]").error_in_exec
    )
    nb("%replay loss x=x[:3] y=y[:3]")


def test_feeding_data_that_only_trained_the_weights_points_to_the_step(nb):
    nb("x = torch.randn(8, 2); line = nn.Linear(2, 1); opt = torch.optim.SGD(line.parameters(), lr=0.1)")
    nb("for _ in range(3): opt.zero_grad(); line(x).square().mean().backward(); opt.step()")
    nb("guess = line(torch.ones(2))")
    refusal = str(nb.run("%replay guess x=torch.ones(8,2)").error_in_exec)
    assert "only initialises" not in refusal and "feed that to the step: `%replay --step --update`" in refusal
    before = nb["line"].weight.clone()
    nb("%replay --step --update x=torch.ones(8,2)")
    assert not torch.equal(nb["line"].weight, before)


def test_a_scaler_that_must_skip_every_step_is_reported(nb):
    nb("w = torch.zeros(1, requires_grad=True); opt = torch.optim.SGD([w], lr=0.1)")
    nb(
        "scaler = torch.amp.GradScaler('cpu')\nfor _ in range(5):\n"
        "    opt.zero_grad(); scaler.scale(w.sqrt().sum()).backward(); scaler.step(opt); scaler.update()"
    )
    assert nb("%why").node.op == "sqrt"


def test_an_inner_gradient_is_shown_although_torch_kept_none(nb):
    nb("net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())\n(3 * net(torch.ones(2))).sum().backward()")
    assert headline(nb("%why net.1.grad")) == "`net.1.grad` is float32 (2,), [3, 3]"


def test_a_report_keeps_its_lines_in_plain_mode(nb, capsys):
    nb("%xmode Plain")
    capsys.readouterr()
    nb.run("torch.ones(2) + torch.ones(3)")
    assert capsys.readouterr().out.strip() == str(nbkit.why())


def test_no_line_of_the_traceback_is_hidden(nb, capsys):
    levels = [f"def level_{i + 1}():\n    return level_{i}()" for i in range(9)]
    nb("\n".join(["def level_0():\n    return torch.ones(2) + torch.ones(3)", *levels]))
    nb.run("try:\n    {}['key']\nexcept KeyError:\n    level_9()")
    shown = capsys.readouterr().out
    assert all(f"return level_{i}()" in shown for i in range(9)) and "{}['key']" in shown


@pytest.mark.parametrize(
    "call",
    [
        "w.register_hook(broken); w.sum().backward()",
        "torch.optim.LBFGS([w]).step(lambda: broken(w))",
        "torch.vmap(broken)(w)",
    ],
)
def test_a_failure_in_code_that_torch_calls_back_shows_that_code(nb, call):
    nb("w = torch.ones(2, requires_grad=True)\ndef broken(x):\n    return x.view(7)")
    nb.run(call)
    assert "return x.view(7)" in str(nb("%why"))


def test_a_test_runners_frames_are_left_out():
    with nbkit.workspace("runner") as space:
        with nbkit.mode("immediate"), pytest.raises(RuntimeError) as caught:
            torch.ones(2) + torch.ones(3)
        space.reset()
    for report in (caught.value.nbkit_report, caught.value.nbkit_report.full):
        assert re.findall(r"#\d+ (\S+),", str(report)) == ["test_why_failures.py"]


def test_a_picture_calls_an_optimizer_by_its_class(nb):
    nb("a, b = nn.Linear(2, 2), nn.Linear(2, 1); opt = torch.optim.SGD(a.parameters(), lr=0.1)")
    nb("b(a(torch.ones(2))).backward(); opt.step()")
    report = nb("%why")
    assert type(report._sketch.node.args[0]).__name__ == "SGD"
    assert "step(SGD)" in report._sketch.listing() or "SGD.step()" in report._sketch.listing()


@pytest.fixture
def handed_over(tmp_path):
    def reload():
        nbkit.get_graph().save(tmp_path / "graph.nbkit")
        nbkit.set_mode("off")
        nbkit.workspace().reset()
        return nbkit.load(tmp_path / "graph.nbkit")

    return reload


@pytest.mark.parametrize(
    "code",
    [
        "a, b = torch.ones(2, 3), torch.ones(4, 5)\nc = a @ b",
        "ids = torch.arange(3) + 1\nvectors = nn.Embedding(3, 2)(ids)",
        "w = torch.ones(2, requires_grad=True)\nh = w.exp()\nh += 1\nh.sum().backward()",
    ],
)
def test_a_saved_failure_is_explained_and_fails_again(nb, handed_over, code):
    nb.run(code)
    here = nbkit.why()
    graph = handed_over()
    assert headline(nbkit.why(graph)) == headline(here) and code.splitlines()[-1] in str(nbkit.why(graph))
    with pytest.raises(nbkit.NodeError) as caught:
        graph.run()
    assert headline(caught.value).partition(": ")[2] == headline(here).partition(": ")[2]


def test_a_saved_failure_runs_with_a_feed_that_fits(nb, handed_over):
    nb.run("a, b = torch.ones(2, 3), torch.ones(4, 5)\nc = a @ b")
    assert handed_over().run({"a": torch.ones(2, 4)})["b"].shape == (4, 5)


def test_a_saved_failure_of_a_layers_own_check_refuses(nb, handed_over):
    nb.run("rnn = nn.GRU(3, 4)\nrnn(torch.ones(7, 5, 2))")
    graph = handed_over()
    assert "rnn(torch.ones(7, 5, 2))" in str(nbkit.why(graph))
    with pytest.raises(
        nbkit.Refusal, match=r"failed in Python code when it was recorded, at In\[3\], line 2"
    ):
        graph.run()


def test_a_saved_nan_and_a_saved_mistake_are_explained(nb, handed_over):
    nb("x = torch.zeros(2)\nratio = x / x")
    assert headline(nbkit.why(handed_over())) == "In a replay, NaN was born in `ratio` (div): 0 / 0"
    nb("%immediate_on --i-know\nloss = F.cross_entropy(torch.randn(2, 3).softmax(1), torch.arange(2))")
    assert headline(nbkit.why(handed_over())).endswith("softmax is applied twice")


def test_a_sound_graph_gets_an_all_clear():
    assert headline(nbkit.why(nbkit.trace(torch.tanh, torch.ones(2)))).startswith("Nothing looks wrong")
