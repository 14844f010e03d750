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

# For each exercise, tempting slips: (a part of the solution, what to write in its place, a part of the hint).
SLIPS = {
    "hidden_of": [('{"x": batch}', "{}", "feed `batch`"), ('"hidden"', '"scores"', "not (7, 32)")],
    "ink": [("dim=1", "dim=0", "each row"), ('"batch"', "3", "a word for its first size")],
    "read_squares": [("-1, 64", "8, 64", "however many")],
    "roll": [
        ("torch.randint(1, 7, ())", "torch.tensor(random.randint(1, 6))", "the same number"),
        ("1, 7", "1, 6", "1 to 5"),
    ],
    "shorten": [
        ("torch.where(length > 1, x / length, x)", "x / max(length, 1)", "Python still makes the choice"),
        ("torch.where(length > 1, x / length, x)", "x / length", "only where"),
    ],
    "centre": [
        (", keepdim=True", "", "column"),
        ("x - x.mean(dim=1, keepdim=True)", "torch.stack([r - r.mean() for r in x])", "no loop"),
    ],
    "match": [("patterns.T", "patterns.reshape(64, 10)", "transpose")],
    "when": [('"never"', '"replay"', "`x / x`"), ('"x[7]": "recording"', '"x[7]": "replay"', "`x[7]`")],
    "entropy": [("shares.clamp(min=1e-8).log())", "shares.log()).nan_to_num()", "the gradient is NaN")],
    "gradients": [("miss * x,", "miss * w,", "other operand")],
    "two_roads": [("return s + a", "return s", "each road")],
    "learn": [("    w.grad = None\n", "", "still in `w.grad`"), ("-=", "+=", "against")],
    "accuracy": [
        (".for_eval()", "", "trained on the test"),
        ("for_eval()", 'prune("loss", "scores")', "dropout"),
    ],
    "train_afresh": [("    step.startup.run()\n", "", "not that of a new model")],
    "count": [('f"{path}."', "path", "h.10")],
    "attention_weights": [
        ("-math.inf", "0", "The future has weight"),
        ("masked_fill(future, -math.inf).softmax(dim=1)", "softmax(dim=1).masked_fill(future, 0)", "add up"),
    ],
    "weight_bytes": [("node.dtype.itemsize", "4", "bfloat16")],
    "substitute": [
        ("    return replace(graph, nodes=nodes)", "    graph.nodes[:] = nodes\n    return graph", "old")
    ],
    "safe_prune": [(" or is_seen", "", "was lost"), ("or is_seen", "or writes(node)", "dead nodes remain")],
    "blur_twice": [
        ("(blur @ blur)", "blur @ blur", "2 ops are left"),
        ("blur @ blur", "blur**2", "entry by"),
    ],
    "break_even": [(' if after < before else float("inf")', "", "never pays")],
    "whole_flip": [
        ("torch.where(x.sum() < 0, -x, x * 2)", "-x if x.sum() < 0 else x * 2", "Python still reads"),
        ("x.sum() < 0", "x < 0", "The sum decides"),
    ],
}
# What the prose says that a lesson will show.
CLAIMS = {
    "01": [
        "equal:    True",
        "shape=(batch,)",
        "#1 In[3], line 6, in network",
        "takes 64 features, but got 8",
    ],
    "02": ["graph:    tensor([2.])", "[4, 4, 4, 4,", "was True when recorded", "was 2 when recorded"],
    "03": [
        "in immediate mode",
        "in graph mode",
        "in graph replay",
        "born in `terms`",
        "broadcasts to (3, 3)",
    ],
    "04": ["tensor(9.12", "w            3        72", "MulBackward0", "tensor(15.)"],
    "05": ["pruned:   False\nfor_eval: True", "trained:       0.", "after startup: 2.3"],
    "06": ["....^^^^^^^", "6,738,415,616 parameters would need 27 GB", "this cell took 0."],
    "07": ["replay:   tensor(10.)\npruned:   tensor(12.)"],
    "08": ["constant", "torch.compile made a graph of ['neg']"],
}


def tagged(cell, tag):
    return tag in cell.metadata.get("tags", ())


def text_of(outputs):
    def one(output):
        if output.output_type == "error":
            return "\n".join(output.traceback)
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
        return text_of(cell.outputs)

    with client.setup_kernel(cwd=FOLDER, env={**os.environ, "IPYTHONDIR": str(tmp_path)}):
        shown = {index: run(index) for index, _ in cells}
        for claim in CLAIMS[path.name[:2]]:
            assert claim in "\n".join(shown.values())
        for index, cell in cells:
            if not tagged(cell, "exercise"):
                run(index)
                continue
            assert shown[index].startswith("Not tried yet")
            name, call, solution = exercise_at(notebook, index)
            for right, wrong, hint in SLIPS[name]:
                assert right in solution
                verdict = run(index, solution.replace(right, wrong) + call)
                assert verdict.startswith("✗ Not yet.") and hint in verdict, (name, wrong, verdict)
            assert run(index, solution + call) == "✓ Correct.\n", name
        if path.name.startswith("08"):
            index = next(index for index, cell in cells if ".compile()" in cell.source)
            run(
                index, "import torch._inductor.config\ntorch._inductor.config.cpp.cxx = ('no-such-compiler',)"
            )
            assert "Nothing was compiled" in run(index)
    assert files() == before


def test_there_are_eight_lessons_and_every_slip_has_its_exercise():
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
    for link in re.findall(r"\]\((\w+\.ipynb)\)", text):
        assert (FOLDER / link).exists()


def test_the_checker_leaves_the_recording_and_the_random_stream_alone(mode, capsys):
    spec = importlib.util.spec_from_file_location("check", FOLDER / "check.py")
    spec.loader.exec_module(check := importlib.util.module_from_spec(spec))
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
