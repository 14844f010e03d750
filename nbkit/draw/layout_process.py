"""Run as a script by `render`: reads DOT, and writes one line of base64 for each format asked for.

Graphviz holds the GIL and ignores interrupts, so it gets a process that can be killed.
"""

import base64
import sys

if __name__ == "__main__":
    folder, *formats = sys.argv[1:]
    sys.path.append(folder)
    import pygraphviz

    source = sys.stdin.buffer.read().decode()
    for format in formats:
        picture = pygraphviz.AGraph(string=source).draw(format=format, prog="dot")
        print(base64.b64encode(picture).decode())
