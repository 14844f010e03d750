import atexit
import signal
import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import nbkit

torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["immediate", "graph"])
def mode(request):
    """Each of the two recording modes."""
    return request.param


class Notebook:
    """A real IPython shell with nbkit loaded. Calling it runs a cell and returns the cell's value."""

    def __init__(self, shell):
        self.shell = shell

    def run(self, source, cell_id=None):
        """Run a cell, and return its result even if it failed."""
        options = {"cell_id": cell_id} if cell_id else {}
        return self.shell.run_cell(source, store_history=True, **options)

    def __call__(self, source, cell_id=None):
        result = self.run(source, cell_id)
        result.raise_error()
        return result.result

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    def __setitem__(self, name, value):
        self.shell.user_ns[name] = value


@pytest.fixture
def nb(monkeypatch):
    """In[1] has loaded nbkit and imported torch, nn, F and nbkit. The mode is off."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    notebook = Notebook(shell)
    notebook("%load_ext nbkit\nimport torch, nbkit, torch.nn.functional as F\nfrom torch import nn")
    yield notebook
    nbkit.unload_ipython_extension(shell)
    # Each shell would collect garbage at exit, and hundreds of them take minutes.
    atexit.unregister(shell.atexit_operations)
    InteractiveShell.clear_instance()
