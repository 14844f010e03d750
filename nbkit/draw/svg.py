"""Making Graphviz's SVG smaller and better looking."""

from __future__ import annotations

import itertools
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from nbkit.draw import style


def tidy(svg: bytes) -> bytes:
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        if element.tag != "text":
            element.text = None
        element.attrib.pop("font-family", None)
    root.set("xmlns", "http://www.w3.org/2000/svg")
    root.set("font-family", style.FONT)
    root.set("text-rendering", "geometricPrecision")
    # One point becomes one pixel.
    for side in ("width", "height"):
        root.set(side, root.attrib[side].removesuffix("pt"))
    for group in list(root.iter("g")):
        # The titles would show our ids as tooltips.
        group[:] = _with_whole_lines([child for child in group if child.tag != "title"])
    # Arrows go first, so that they pass behind the titles of frames.
    root[0][:] = sorted(root[0], key=lambda child: child.get("class") != "edge")
    return ElementTree.tostring(root, encoding="unicode").encode()


def _with_whole_lines(children: list[Element]) -> list[Element]:
    """Graphviz places a bold name and the text after it apart, and in another font they would overlap."""
    joined = []
    for y, line in itertools.groupby(children, lambda child: child.get("y")):
        first, *rest = line
        if y is None:
            joined += [first, *rest]
            continue
        for part in rest:
            ElementTree.SubElement(first, "tspan", {"font-weight": "normal"}).text = part.text
        # Graphviz measures hinted glyphs, which are a little narrower than a browser's.
        first.set("font-size", f"{0.97 * float(first.attrib['font-size']):.1f}")
        joined.append(first)
    return joined
