"""Run the lessons and store their outputs: `python notebooks/refresh.py`, or `... 03 05` for some."""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
WIDGET = "application/vnd.jupyter.widget-view+json"


def lessons():
    return sorted(HERE.glob("[0-9][0-9]_*.ipynb"))


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        # Its own temporary folder, so that torch.compile starts as cold as it does for a student.
        environment = {**os.environ, "TMPDIR": scratch, "IPYTHONDIR": scratch}
        client = NotebookClient(
            notebook, record_timing=False, store_widget_state=False, coalesce_streams=True
        )
        client.execute(cwd=HERE, env=environment)
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            # A widget is dead without its kernel; the explorer is followed by a still picture.
            outputs = [output for output in cell.outputs if WIDGET not in output.get("data", {})]
            cell.outputs = [nbformat.from_dict(scrubbed(slimmed(output), scratch)) for output in outputs]
    nbformat.write(nbformat.from_dict(notebook), path)


def slimmed(output):
    """One form of each picture and report: the one that GitHub shows."""
    data = output.get("data", {})
    data.pop("text/html", None)
    if "image/png" in data:
        data["text/plain"] = "<picture>"
    return output


def scrubbed(item, scratch):
    """Without this machine's paths."""
    if isinstance(item, dict):
        return {key: value if key == "image/png" else scrubbed(value, scratch) for key, value in item.items()}
    if isinstance(item, list):
        return [scrubbed(value, scratch) for value in item]
    if not isinstance(item, str):
        return item
    item = re.sub(re.escape(scratch) + r"[/\\]\w+", "...", item)
    item = re.sub(r"[\w~:./\\-]*[/\\]site-packages", "...", item)
    return item.replace(str(HERE.parent), "...")


if __name__ == "__main__":
    chosen = [path for path in lessons() if path.name.startswith(tuple(sys.argv[1:]) or "")]
    if not chosen:
        sys.exit("No lesson starts with that. Give numbers such as 03 05, or nothing for all.")
    for path in chosen:
        start = time.perf_counter()
        refresh(path)
        print(
            f"{path.name}: {time.perf_counter() - start:.0f} s, {path.stat().st_size // 1000} kB", flush=True
        )
