"""Shared by the tests and the doctests."""

import pytest
import torch

import nbkit
from nbkit.api import workspaces


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    # `torch.compile` switches these checks off for the rest of the process.
    torch.distributions.Distribution.set_default_validate_args(True)
    yield
    nbkit.set_mode("off")
    workspaces.switch(nbkit.workspace("default"))
    workspaces.named.clear()
    workspaces.switch(nbkit.workspace("default"))
    nbkit.workspace().reset()
