"""Reading a picture back from its SVG."""

import base64
import re
from xml.etree import ElementTree

from nbkit.draw import render

SVG = "{http://www.w3.org/2000/svg}"


class Picture:
    """The boxes, frames and arrows of a graph as it is displayed."""

    def __init__(self, graph, **options):
        if options:
            (self.svg,) = render.render(graph.to_dot(**options).source, "svg")
        else:
            self.svg = embedded(graph._repr_mimebundle_()["text/html"])
        root = ElementTree.fromstring(self.svg)
        self.size = int(root.get("width")), int(root.get("height"))
        # Graphviz writes the boxes in an order of its own.
        groups = sorted(root.iter(f"{SVG}g"), key=lambda group: group.get("id").rjust(9))
        lines = {
            group.get("id"): [
                " ".join("".join(text.itertext()).split()) for text in group.findall(f"{SVG}text")
            ]
            for group in groups
        }
        self.boxes = [rows for id, rows in lines.items() if re.fullmatch(r"n\d+", id)]
        self.titles = [rows[0] for rows in self.boxes]
        self.frames = [rows[0] for id, rows in lines.items() if re.fullmatch(r"p\d+", id)]
        ends = [id.split("-") for id in lines if "-" in id]
        self.arrows = {(lines[tail][0], lines[head][0], kind) for tail, head, kind in ends}
        self.note = "".join(lines["graph0"])


def embedded(html):
    return base64.b64decode(re.search(r"base64,([^\"]+)", html)[1])
