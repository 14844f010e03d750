"""Every lesson in a real kernel: once as a student finds it, and again with its exercises answered."""

import importlib.util
import json
import os
import re
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient

import nbkit

FOLDER = Path(__file__).parents[1] / "notebooks"
LESSONS = sorted(FOLDER.glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
WRONG = re.compile(r"✗ Not yet\. .+\n  gave:   (.+\n)+  wanted: .+\n")

# For each exercise, tempting slips: (a part of the solution, what to write in its place, a part of the hint).
SLIPS = {
    "hidden_of": [
        ('{"x": batch}', "{}", "recorded input"),
        ('"hidden"', '"scores"', "wanted: shape (7, 32)"),
    ],
    "ink": [
        ("dim=1", "dim=0", "each row"),
        ('"batch"', "3", "a word for its first size"),
        ('nbkit.placeholder("x", ("batch", 64))', "images", "gave:   real data in"),
        ('nbkit.placeholder("x", ("batch", 64))', 'nbkit.feed("x", unseen, {0: "batch"})', "Use no data"),
        ('nbkit.placeholder("x", ("batch", 64))', "torch.rand(5, 64)", "no input"),
    ],
    "read_squares": [("-1, 64", "8, 64", "however many")],
    "roll": [
        ("torch.randint(1, 7, ())", "torch.tensor(random.randint(1, 6))", "the same number"),
        ("1, 7", "1, 6", "leaves out `high`"),
    ],
    "shorten": [
        ("torch.where(length > 1, x / length, x)", "x / max(length, 1)", "Python still reads"),
        ("torch.where(length > 1, x / length, x)", "x / length", "only where"),
    ],
    "rescale": [("x / peak", "x / log[-1]", "comes back into an op"), (".item()", "", "plain number")],
    "centre": [
        (", keepdim=True", "", "form a column"),
        ("dim=1", "dim=0", "each column"),
        ("x - x.mean(dim=1, keepdim=True)", "torch.stack([r - r.mean() for r in x])", "no loop"),
    ],
    "match": [
        ("patterns.T", "patterns.reshape(64, 10)", "transpose"),
        ("patterns.T", "templates.T", "the two arguments"),
        ("patterns.T", "patterns", "(6x64 and 10x64)"),
    ],
    "when": [('"never"', '"replay"', "`x / x`"), ('"x[7]": "recording"', '"x[7]": "replay"', "`x[7]`")],
    "entropy": [("shares.clamp(min=1e-8).log())", "shares.log()).nan_to_num()", "the gradient is NaN")],
    "gradients": [("miss * x,", "miss * w,", "other operand")],
    "two_roads": [("return s + a", "return s", "each road")],
    "learn": [
        ("    w.grad = None\n", "", "still in `w.grad`"),
        ("-=", "+=", "uphill"),
        ("w -= ", "w = w - ", "did not move"),
    ],
    "accuracy": [
        (".for_eval()", "", "trained on the test"),
        ("for_eval()", 'prune("loss", "scores")', "dropout is still on"),
        (".float().mean()", ".sum()", "how many it gets right"),
        (".mean()", ".mean() * 100", "a percentage"),
        (".float().mean()", "", "Take the mean"),
    ],
    "train_afresh": [
        ("    step.startup.run()\n", "", "go on from the trained model"),
        ('"loss")', '"loss", trial=True)', "does not learn"),
        ("in batches]", "in batches[:2]]", "one loss for each batch"),
    ],
    "epoch_losses": [
        (".view(epochs, -1).mean(dim=1)", "", "one loss for each step"),
        ("(epochs, -1).mean(dim=1)", "(-1, epochs).mean(dim=0)", "Each row"),
    ],
    "count": [('f"{path}."', "path", "h.10")],
    "attention_weights": [
        ("-math.inf", "0", "The future has weight"),
        ("masked_fill(future, -math.inf).softmax(dim=1)", "softmax(dim=1).masked_fill(future, 0)", "add up"),
    ],
    "transplant": [(", address: organ", "", "host's own"), ('"ids": host, ', "", "recorded text")],
    "weight_bytes": [("node.dtype.itemsize", "4", "bfloat16"), (" * node.dtype.itemsize", "", "how many")],
    "substitute": [
        (
            "    return replace(graph, nodes=nodes)",
            "    graph.nodes[:] = nodes\n    return graph",
            "old graph",
        )
    ],
    "safe_prune": [(" or is_seen", "", "was lost"), ("or is_seen", "or writes(node)", "dead nodes remain")],
    "blur_twice": [("(blur @ blur)", "blur @ blur", "2 ops after"), ("blur @ blur", "blur**2", "entry by")],
    "break_even": [(' if after < before else float("inf")', "", "never pays")],
    "whole_flip": [
        ("torch.where(x.sum() < 0, -x, x * 2)", "-x if x.sum() < 0 else x * 2", "must not read"),
        ("x.sum() < 0", "x < 0", "The sum decides"),
    ],
    "new_head": [("model.parameters()", "model[0].parameters()", "without 2.weight, 2.bias")],
    "deep_net": [
        ("nn.ReLU()", "nn.Sigmoid()", "still fades"),
        ("nn.init.kaiming_normal_(layer.weight)", "", "still fades"),
        (", nn.ReLU()", "", "no more than one"),
    ],
    "leaks": [
        ("[1:]", "", "only the others"),
        ("other[0] = torch.randn_like(x[0])", "x[0] = 0", "changed `x`"),
    ],
    "row_products": [("(a * b).sum(dim=1)", "(a @ b.T).diagonal()", "a peak of 4.")],
    "layer_norm": [
        (", correction=0", "", "n - 1"),
        ("(variance + 1e-5).sqrt()", "(variance.sqrt() + 1e-5)", "inside the square root"),
    ],
    "all_reduce": [(" / len(gradients)", "", "the sum"), ("[mean for _ in gradients]", "mean", "a list")],
}
# Other right answers: (a part of the solution, what to write in its place).
ALSO_RIGHT = {
    "shorten": [("torch.where(length > 1, x / length, x)", "x / length.clamp(min=1)")],
    "match": [("x @ patterns.T", "(x[:, None] * patterns).sum(dim=2)"), ("patterns.T", "patterns.T.float()")],
    "accuracy": [(".mean()", ".mean().item()")],
    "train_afresh": [
        ('step.run(batch, "loss").item()', 'round(step.run(batch, "loss").item(), 2)'),
        (".item()", ""),
        ('[step.run(batch, "loss").item() for batch in batches]', 'step.fit(batches, fetch="loss")'),
    ],
    "break_even": [("cost / (before - after)", "-(-cost // (before - after))")],
    "leaks": [("not torch.allclose(model(x)[1:], model(other)[1:])", "(model(x) != model(other))[1:].any()")],
}
# What the prose says that a lesson will show.
CLAIMS = {
    "01": [
        "equal:    True",
        "shape=(batch,)",
        "#1 In[3], line 6, in network",
        "takes 64 features, but got 8",
    ],
    "02": [
        "graph:    tensor([2.])",
        "[4, 4, 4, 4,",
        "was True when recorded",
        "div(x, 4.0)",
        "was 4.0 when recorded",
        "was 2 when recorded",
    ],
    "03": [
        "in immediate mode",
        "in graph mode",
        "in graph replay",
        "born in `terms`",
        "broadcasts to (3, 3)",
    ],
    "04": ["tensor(9.12", "w            3        72", "MulBackward0", "tensor(15.)"],
    "05": [
        "pruned:   False\nfor_eval: True",
        "trained:       0.",
        "after startup: 2.3",
        "240 more steps: loss 0.",
    ],
    "06": ["....^^^^^^^", "....^......", "6,738,415,616 parameters would need 27 GB", "this cell took 0."],
    "07": [
        "v2 = exp(...) is infinite",
        "replay:   tensor(10.)\npruned:   tensor(12.)",
        "pruned: tensor(10.)",
        *("fill(", "node.func(*args, **kwargs)", "real[", "node.live", "node.ambient", "node.guard"),
    ],
    "08": ["constant", "torch.compile made a graph of ['neg']"],
    "09": [
        *("update/weight", "output spread", "dead or saturated"),
        "gradients pile up",
        "gradients vanish",
        "kaiming_normal_",
        "batch_first=True",
        "Not checked",
    ],
    "10": [
        "77 MB at the peak",
        "equal: False",
        "rounding in float32",
        "half    is off by 0.4",
        "ported  is off by 0.0",
        "rounding in bfloat16",
        "`eps` is 1e-05 against 0.0001",
        "all_reduce",
        "the same but for rounding: True",
    ],
}


def tagged(cell, tag):
    return tag in cell.metadata.get("tags", ())


def text_of(outputs):
    def one(output):
        if output.output_type == "error":
            return "\n".join(output.traceback)
        if WIDGET in output.get("data", {}):
            return ""
        return output.get("text") or output.get("data", {}).get("text/plain", "")

    return "".join(map(one, outputs))


def exercise_at(notebook, index):
    """An exercise's name, its last line, which calls the checker, and the solution folded below it."""
    call = notebook.cells[index].source.splitlines()[-1]
    folded = re.match(r"<details>.*?```python\n(.*?)```", notebook.cells[index + 1].source, re.DOTALL)
    return re.match(r"check\.(\w+)\(", call)[1], call, folded[1]


def files():
    return {path for path in FOLDER.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_runs_unsolved_and_marks_its_exercises(path, tmp_path):
    notebook, before = nbformat.read(path, as_version=4), files()
    cells = [(index, cell) for index, cell in enumerate(notebook.cells) if cell.cell_type == "code"]
    client = NotebookClient(notebook, timeout=600)

    def run(index, source=None):
        """Run a cell, with `source` typed into it. It must fail if it is tagged to, and only then."""
        original = notebook.cells[index]
        cell = nbformat.from_dict({**original, "source": source or original.source})
        client.execute_cell(cell, index)
        notebook.cells[index] = original
        failed = any(output.output_type == "error" for output in cell.outputs)
        assert failed == tagged(cell, "raises-exception"), cell.source
        # A picture that cannot be drawn only warns.
        said = [output.text for output in cell.outputs if output.get("name") == "stderr"]
        assert [text for text in said if "Warning" in text] == []
        return text_of(cell.outputs)

    with client.setup_kernel(cwd=FOLDER, env={**os.environ, "IPYTHONDIR": str(tmp_path)}):
        shown = {index: run(index) for index, _ in cells}
        for claim in CLAIMS[path.name[:2]]:
            assert claim in "\n".join(shown.values())
        for index, cell in cells:
            if not tagged(cell, "exercise"):
                if not tagged(cell, "slow"):
                    run(index)
                continue
            assert shown[index].startswith("Not tried yet")
            name, call, solution = exercise_at(notebook, index)
            for right, wrong, hint in SLIPS[name]:
                assert right in solution
                verdict = run(index, solution.replace(right, wrong) + call)
                assert WRONG.fullmatch(verdict) and hint in verdict, (name, wrong, verdict)
            for right, other in ALSO_RIGHT.get(name, ()):
                assert right in solution
                assert run(index, solution.replace(right, other) + call) == "✓ Correct.\n", (name, other)
            assert run(index, solution + call) == "✓ Correct.\n", name
        if path.name.startswith("08"):
            index = next(index for index, cell in cells if ".compile()" in cell.source)
            run(
                index, "import torch._inductor.config\ntorch._inductor.config.cpp.cxx = ('no-such-compiler',)"
            )
            assert "Nothing was compiled" in run(index)
    assert files() == before


def test_every_lesson_has_claims_and_every_exercise_slips():
    assert [path.name[:2] for path in LESSONS] == list(CLAIMS)
    names = [name for path in LESSONS for name in re.findall(r'"check\.(\w+)\(', path.read_text("utf-8"))]
    assert names == list(SLIPS)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_stored_outputs_are_complete_small_and_portable(path):
    text = path.read_text("utf-8")
    code = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert len(text) < 250_000
    assert not re.search(r'jupyter\.widget|iopub|site-packages|ipykernel_\d|"stderr"|[ "](/\w+){2}', text)
    assert '"image/png"' in text
    for link in re.findall(r"\]\((\w+\.ipynb)\)", text):
        assert (FOLDER / link).exists()


@pytest.fixture(scope="module")
def check():
    spec = importlib.util.spec_from_file_location("check", FOLDER / "check.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("name", [name for name in SLIPS if name not in ("ink", "when")])
def test_an_answer_of_the_wrong_kind_gets_a_hint_and_does_not_break_the_checker(check, name, capsys):
    toolkit = (lambda *_: None, lambda *_: None) if name in ("substitute", "safe_prune") else ()
    for result in (None, "seven", [], [torch.ones(2), 3], {"loss": 1.0}, -7.5, torch.full((2, 1, 3), 9.0)):
        getattr(check, name)(lambda *_, result=result: result, *toolkit)
        assert WRONG.fullmatch(verdict := capsys.readouterr().out), verdict
    getattr(check, name)(lambda *_: 1 / 0, *toolkit)
    assert "gave:   ZeroDivisionError: division by zero" in capsys.readouterr().out


def test_a_hint_shows_the_first_number_that_differs(check, capsys):
    check.match(lambda x, patterns: (x @ patterns.T).index_fill(0, torch.tensor(5), 1000.0))
    assert re.search(r"gave:   1000 at \[5, 0\]\n  wanted: \S+ at \[5, 0\]", capsys.readouterr().out)


def test_the_checker_owns_up_to_its_own_error(check, capsys, monkeypatch):
    monkeypatch.setattr(check, "_numbers", lambda count: 1 / 0)
    check.two_roads(lambda a, b: 2 * a + b)
    assert capsys.readouterr().out == (
        "? The checker broke, so your answer may well be right. Compare it with the solution.\n"
        "  ZeroDivisionError: division by zero\n"
    )


def test_the_checker_leaves_the_recording_and_the_random_stream_alone(check, mode, capsys):
    stream = torch.get_rng_state()
    with nbkit.mode(mode):
        torch.ones(2).exp()
        check.match(lambda x, patterns: x @ patterns.T)
        check.centre(lambda x: x @ torch.ones(9))
        check.train_afresh(lambda step, batches: [])
        assert nbkit.get_mode() == mode
    assert [line[0] for line in capsys.readouterr().out.splitlines() if line[0] in "✓✗"] == ["✓", "✗", "✗"]
    assert [node.op for node in nbkit.get_graph().nodes] == ["ones", "exp"]
    assert nbkit.why().node is None
    assert torch.equal(torch.get_rng_state(), stream)
