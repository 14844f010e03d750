"""A report's form: its size, its HTML, its file, and that it never gets in the user's way."""

import gc
import pickle
import re
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch

import nbkit
from nbkit.explain.failures import rules

DOCS = Path(__file__).parent.parent / "docs"


def without_torch(text):
    """Torch's own words differ between its versions."""
    return re.sub(r"\n+torch said: .*?(?=\n```|\Z)", "", str(text), flags=re.S)


@pytest.fixture
def attention(nb):
    nb("%immediate_on --i-know --fresh")
    nb("keys = torch.ones(4, 5)\nquery = torch.ones(2, 4)")
    nb("def attend(query, keys):\n    scores = query @ keys\n    return scores.softmax(-1)")
    nb("out = attend(query, keys)")
    return nb


def test_the_gallery_shows_what_its_examples_print(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    page = runpy.run_path(str(DOCS / "make_errors.py"))["page"]()
    assert without_torch(page) == without_torch((DOCS / "errors.md").read_text(encoding="utf-8"))


def test_a_replay_reports_the_stack_of_a_cell_that_is_gone(attention):
    attention("del attend")
    error = attention.run("%replay out query=torch.ones(2, 3)").error_in_exec
    assert isinstance(error, nbkit.NodeError) and isinstance(error.__cause__, RuntimeError)
    assert without_torch(error.report).splitlines() == [
        "NodeError in graph replay: `scores` (matmul) cannot multiply (2, 3) by (4, 5)",
        "",
        "Recorded at",
        "  #0 In[5], line 1             out = attend(query, keys)",
        "  #1 In[4], line 2, in attend  scores = query @ keys",
        "                                        ^^^^^^^^^^^^",
        "  query  float32 (2, 3)  fed; it was (2, 4) when recorded",
        "  keys   float32 (4, 5)  from In[3], line 1: keys = torch.ones(4, 5)",
        "",
        "The last size of `query` must equal the first of `keys`.",
    ]
    assert attention("%why") is error.report and error.report.node is error.node


def test_a_replay_names_the_feed_behind_an_operand(nb):
    nb("%immediate_on --i-know --fresh\nx = torch.ones(2, 4)\ny = x.relu() @ torch.ones(4)")
    report = nb.run("%replay y x=torch.ones(2, 3)").error_in_exec.report
    assert "`x` was fed as float32 (2, 3); it was (2, 4) when recorded." in str(report).splitlines()


def test_a_failing_cell_shows_the_report_and_keeps_torchs_exception(attention, capsys):
    error = attention.run("attend(keys, keys)").error_in_exec
    assert type(error) is RuntimeError and "cannot be multiplied" in str(error)
    assert capsys.readouterr().out.strip() == str(nbkit.why())
    attention("%tb")
    assert capsys.readouterr().out.strip() == str(nbkit.why())


def test_debug_opens_in_the_users_frame(attention, monkeypatch, capsys):
    attention.run("attend(keys, keys)")
    answers = iter(["p tuple(query.shape) * 2", "q"])
    monkeypatch.setattr("builtins.input", lambda prompt="": next(answers))
    attention("%debug")
    assert "(4, 5, 4, 5)" in capsys.readouterr().out


def test_a_deep_stack_and_many_operands_fit_on_a_screen(nb):
    nb("%immediate_on --i-know --fresh")
    nb("\n".join(f"part_{i} = torch.ones({i + 1}, {i + 1}) * {i}" for i in range(9)))
    nb("def level_0():\n    return torch.hstack([" + ", ".join(f"part_{i}" for i in range(9)) + "])")
    nb("\n".join(f"def level_{i + 1}():\n    return level_{i}()" for i in range(12)))
    nb.run("level_12()")
    text, full = str(nb("%why")), str(nb("%why --full"))
    assert len(text.splitlines()) <= 30
    assert len(set(re.findall(r"part_\d = .*|return .*|level_12\(\)", text))) == 6
    assert "     ... 9 more calls; `%why --full` shows them" in text.splitlines()
    assert all(f"return level_{i}()" in full for i in range(12)) and "part_8 = " in full


def test_full_unfolds_library_frames(nb):
    nb.run("%immediate_on --i-know --fresh\nnn.Linear(2, 2)(torch.ones(3))")
    assert "linear.py" not in str(nb("%why")) and "linear.py" in str(nb("%why --full"))


def test_html_has_the_picture_and_keeps_source_as_text(nb):
    nb.run("%immediate_on --i-know --fresh\ntorch.ones(2) + torch.ones(3)  # <script>")
    page = nbkit.why()._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert '<img src="data:image/' in page


def test_save_lists_the_graph_with_markers_and_unreached_nodes(attention, tmp_path):
    attention.run("%replay out query=torch.ones(2, 3)")
    nbkit.why().save(tmp_path / "report.txt")
    text = (tmp_path / "report.txt").read_text(encoding="utf-8")
    assert text.startswith(str(nbkit.why()))
    failed, unreached = (" ".join(line.split()) for line in text.splitlines()[-2:])
    assert failed.startswith("-> #1 scores = matmul(query, keys) FAILED")
    assert failed.endswith("# In[4], line 2, in attend: scores = query @ keys")
    assert unreached.endswith("return scores.softmax(-1) [not reached]")
    nbkit.why().save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_a_report_keeps_no_tensor_alive():
    def fail():
        layer = torch.nn.Linear(2, 2)
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
        with pytest.raises(RuntimeError):
            layer(torch.ones(3))
        return weakref.ref(layer.weight)

    with nbkit.workspace("reports") as space:
        with nbkit.mode("immediate"):
            weight = fail()
        report = nbkit.why()
        space.reset()
    gc.collect()
    assert weight() is None
    assert report.node.op == "linear" and "<img" in report._repr_html_()


def test_an_exception_with_a_report_can_be_pickled(attention):
    for source in ("attend(keys, keys)", "%replay out query=torch.ones(3)"):
        error = attention.run(source).error_in_exec
        assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_bug_in_the_report_does_not_hide_the_error(attention, monkeypatch):
    monkeypatch.setattr(rules, "report_of", None)
    error = attention.run("attend(keys, keys)").error_in_exec
    assert type(error) is RuntimeError
    assert str(nbkit.why()).splitlines()[:2] == [
        "RuntimeError in immediate mode: `matmul` failed at In[4], line 2, in attend: scores = query @ keys",
        f"torch said: {error}",
    ]
