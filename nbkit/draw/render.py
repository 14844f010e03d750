"""Laying DOT out, in a child process with a time limit."""

from __future__ import annotations

import base64
import html
import importlib.util
import io
import shutil
import subprocess
import sys
from pathlib import Path

from nbkit.draw.svg import tidy

SECONDS = 10.0


class RenderError(RuntimeError):
    """Graphviz is missing, or it failed."""


class TooSlow(RenderError):
    pass


def render(source: str, *formats: str) -> list[bytes]:
    """The picture in each format: by pygraphviz, or else by a `dot` program."""
    try:
        pictures = _by_pygraphviz(source, formats)
    except TooSlow:
        raise
    except RenderError:
        if (program := shutil.which("dot")) is None:
            raise
        pictures = [_run([program, f"-T{format}"], source) for format in formats]
    return [tidy(picture) if format == "svg" else picture for format, picture in zip(formats, pictures)]


def _by_pygraphviz(source: str, formats: tuple[str, ...]) -> list[bytes]:
    spec = importlib.util.find_spec("pygraphviz")
    if spec is None or spec.origin is None:
        raise RenderError("Drawing needs Graphviz: `pip install pygraphviz`.")
    script = Path(__file__).with_name("layout_process.py")
    # -P keeps this folder's modules from hiding the standard library's.
    command = [sys.executable, "-P", str(script), str(Path(spec.origin).parents[1]), *formats]
    return [base64.b64decode(line) for line in _run(command, source).splitlines()[-len(formats) :]]


def _run(command: list[str], source: str) -> bytes:
    try:
        # On an interrupt, too, `run` kills the child.
        done = subprocess.run(command, input=source.encode(), capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise TooSlow(f"The layout took more than {SECONDS:g} s.") from None
    except OSError as error:
        raise RenderError(f"Graphviz could not start: {error}") from None
    if done.returncode or not done.stdout:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        raise RenderError(f"Graphviz failed: {said[-1] if said else f'exit status {done.returncode}'}")
    return done.stdout


def with_palette(png: bytes) -> bytes:
    """A PNG of about a quarter of the size, if Pillow happens to be installed."""
    try:
        from PIL import Image
    except ImportError:
        return png
    smaller = io.BytesIO()
    Image.open(io.BytesIO(png)).quantize(128, Image.Quantize.FASTOCTREE).save(smaller, "PNG", optimize=True)
    return smaller.getvalue()


def image_tag(svg: bytes, description: str) -> str:
    """An untrusted notebook strips inline SVG, but shows it as an image."""
    address = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img src="{address}" alt="{html.escape(description)}" style="max-width:100%">'
