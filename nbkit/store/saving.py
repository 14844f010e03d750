"""`save` and `load`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import IO

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.program import Program
from nbkit.store import archive, reader, writer
from nbkit.store.tables import Damaged, Entry

FORMAT, VERSION = "nbkit graph", 2


def save(program: Program, path: str | os.PathLike[str]) -> None:
    tables, storages = writer.write(program)
    header = {"format": FORMAT, "version": VERSION, "torch": str(torch.__version__)}
    document = json.dumps(header | tables, separators=(",", ":"), allow_nan=False).encode()
    if len(document) > archive.LARGEST_DOCUMENT:
        raise Refusal(
            f"This graph's {len(program.nodes):,} nodes take {len(document):,} bytes, and a file may have "
            f"{archive.LARGEST_DOCUMENT:,}. Prune it, or record one step on its own."
        )
    archive.write(Path(path), document, storages)


def load(path: str | os.PathLike[str]) -> Program:
    # State has to be trainable, wherever it is loaded.
    with open(Path(path), "rb") as file, torch.inference_mode(False):
        try:
            return _read(file, path)
        except (Refusal, MemoryError):
            raise
        except Damaged as error:
            reason = str(error)
        except RecursionError:
            reason = "it is nested too deeply"
        except Exception as error:
            # zipfile, json, safetensors and torch each check their part, and have their own errors.
            reason = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    raise Refusal(f"{path} is damaged, or is not a saved graph: {reason}.")


def _read(file: IO[bytes], path: str | os.PathLike[str]) -> Program:
    document = Entry(archive.read_document(file))
    document.choice("format", [FORMAT])
    # Each version only adds optional fields to the one before.
    if not 1 <= (version := document.get("version", int)) <= VERSION:
        raise Refusal(
            f"{path} is in version {version} of the file format, and this nbkit reads up to {VERSION}. "
            "Upgrade nbkit."
        )
    return reader.read(document, archive.read_storages(file))
