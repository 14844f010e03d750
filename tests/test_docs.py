"""The manual's examples run, and print what the manual says. Its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```\n)?", re.S)


def output_of(nb, source, capsys):
    """What a terminal would show: the error, or else what the cell printed and its value."""
    capsys.readouterr()
    result = nb.run(source)
    printed = capsys.readouterr().out
    if result.error_in_exec is not None:
        return "\n".join(result.error_in_exec._render_traceback_()) + "\n", False
    result.raise_error()
    return printed if result.result is None else f"{result.result!r}\n", True


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/replay.md"])
def test_examples(nb, capsys, page):
    examples = EXAMPLE.findall((ROOT / page).read_text(encoding="utf-8"))
    assert examples
    nb("%unload_ext nbkit")
    nb.shell.reset()
    for source, shown in examples:
        output, succeeded = output_of(nb, source, capsys)
        assert output == shown if shown else succeeded, output


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
