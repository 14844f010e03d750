"""Shared by the tests and the doctests."""

import pytest
import torch

import nbkit
from nbkit.api import workspaces


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    yield
    nbkit.set_mode("off")
    workspaces.switch(nbkit.workspace("default"))
    workspaces.named.clear()
    workspaces.switch(nbkit.workspace("default"))
    nbkit.workspace().reset()
