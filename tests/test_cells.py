"""Which executions are one cell, on each front end."""

import pytest
import torch

import nbkit
from nbkit.source import files


def ops():
    return [node.op for node in nbkit.get_graph().nodes if node.op != "input"]


def sent_with(nb, **metadata):
    nb.shell.parent_header = {"metadata": metadata}


@pytest.mark.parametrize("cell_id", ["first", None])
def test_the_cell_that_loads_nbkit_is_replaced_like_any_other(nb, cell_id):
    nb("%unload_ext nbkit")
    for _ in range(2):
        nb("%load_ext nbkit\n%immediate_on\ny = torch.ones(2) * 2\n", cell_id)
    assert ops() == ["ones", "mul"]


def test_an_edited_cell_is_replaced_on_colab(nb):
    nb("x = torch.ones(2)\n%immediate_on")
    for cell, source in [("a", "y = x.sin()"), ("b", "z = x.exp()"), ("a", "y = x.cos()")]:
        sent_with(nb, colab={"cell_id": cell})
        nb(source)
    assert ops() == ["exp", "cos"]


def test_a_deleted_cell_goes_but_for_what_later_values_need(nb):
    nb("x = torch.ones(2)\n%immediate_on")
    nb("y = x.sin()\nunused = x.tan()", "a")
    nb("z = y.exp()", "b")
    sent_with(nb, deletedCells=["a", "never run"])
    nb("pass", "c")
    assert ops() == ["sin", "exp"]


def test_a_variable_view_adds_no_guard(nb):
    nb("x = torch.ones(2)\n%immediate_on\ny = x * 2", "a")
    nb.shell.run_cell("_shown = [(len(t), t.shape, t[:1].tolist()) for t in (x, y)]").raise_error()
    nb("z = y + 1", "b")
    assert ops() == ["mul", "add"]
    assert nbkit.get_graph().run({"x": torch.zeros(3)}, "z").tolist() == [1, 1, 1]


def test_code_without_history_that_assigns_or_writes_is_recorded(nb):
    nb("x = torch.ones(2)\n%immediate_on\ny = x * 2", "a")
    nb.shell.run_cell("y.add_(1)")
    nb.shell.run_cell("z = y.neg()")
    assert ops() == ["mul", "add_", "neg"]


@pytest.mark.parametrize("write", ["w += {}", "w[0] += {}", "w[:1].add_({})"])
def test_an_edited_cell_that_writes_an_input_replays_only_its_new_write(nb, mode, write):
    nb(f"w = torch.zeros(2)\n%mode {mode}")
    nb("w *= 2", "a")
    for amount in (100, 1):
        nb(write.format(amount), "b")
    nb("y = w + 1", "c")
    nb("%mode off")
    assert nbkit.get_graph("y").run({"w": torch.ones(2)}, "y")[0] == 4


def test_each_line_of_a_long_cell_looks_at_little_of_the_rest(nb, monkeypatch):
    looks = []
    monkeypatch.setattr(files, "span_of", lambda node, real=files.span_of: looks.append(1) or real(node))
    nb("x = torch.ones(1)\n%immediate_on")
    nb("\n".join(f"y = x * {n}" for n in range(300)))
    assert 300 < len(looks) < 300 * 30
