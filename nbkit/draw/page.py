"""A picture as one web page that needs nothing else."""

from __future__ import annotations

from html import escape
from pathlib import Path

from nbkit.draw import labels
from nbkit.draw.source import stack_html
from nbkit.draw.view import Box, View

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{css}
:root {{ color-scheme: light dark; }}
body {{ margin: 0; }}
.nbkit-viewer {{ --nbkit-height: calc(100vh - 2px); }}
.nbkit-viewer .nbkit-main {{ resize: none; }}
</style>
<div class="nbkit-viewer"><div class="nbkit-main">
<div class="nbkit-canvas" tabindex="0" aria-label="Graph">{svg}</div>
<div class="nbkit-details" aria-live="polite">
<p class="nbkit-where">Click a box for its source. Drag to pan, scroll to zoom, 0 to fit, 9 to see it all.</p>
</div>
</div></div>
{details}
<script type="module">
{script}
const canvas = document.querySelector(".nbkit-canvas");
new Viewer(canvas, (id) => {{
  const details = document.getElementById(`about-${{id}}`);
  if (details) document.querySelector(".nbkit-details").innerHTML = details.innerHTML;
}});
canvas.focus();
</script>
</html>
"""


def asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def page(view: View, svg: str, title: str) -> str:
    details = "\n".join(f'<template id="about-{box.id}">{_about(view, box)}</template>' for box in view.boxes)
    css, script = asset("viewer.css"), asset("viewer.js")
    return _PAGE.format(title=escape(title), css=css, svg=svg, details=details, script=script)


def _about(view: View, box: Box) -> str:
    label = labels.label(view.outline, box)
    rows = "".join(f"<div>{escape(row)}</div>" for _, row in label.rows)
    return f"<h4>{escape(label.headline)}</h4>{rows}<h5>Recorded at</h5>{stack_html(box.nodes[0])}"
