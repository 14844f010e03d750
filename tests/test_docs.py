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


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/replay.md", "docs/training.md"])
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
    def leads_somewhere(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    assert [link for link in links if not leads_somewhere(*link)] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """The name that GitHub gives to each heading."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\(docs/(\w+\.md)\)", prose(ROOT / "README.md"), re.M)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
