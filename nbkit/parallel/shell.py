"""`python -m nbkit fit`: training from files, alone or as one of the workers that `torchrun` starts."""

from __future__ import annotations

import hashlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from nbkit.data import CachedReader
from nbkit.explain.answers import of_replay
from nbkit.explain.failures.rules import explain_failure
from nbkit.explain.report import Incident
from nbkit.graph.errors import Refusal
from nbkit.observe.trace import Stopped
from nbkit.parallel import mail
from nbkit.parallel.processes import join_torchrun, use_own_gpu
from nbkit.parallel.replica import Replica, backend_for, gpu_of, rounds
from nbkit.replay import streams
from nbkit.replay.fit import say_left_over
from nbkit.replay.stepper import Stepper
from nbkit.store import saving

_FORMAT = "nbkit checkpoint 1"


@dataclass(frozen=True)
class Options:
    graph: Path
    cache: Path
    output: Path
    epochs: int
    batch_size: int | None
    shuffle: bool
    seed: int
    checkpoint_every: int
    assume: bool


class Training:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.count = int(os.environ.get("WORLD_SIZE", "1"))
        self.checkpoint = options.output.with_name(f"{options.output.name}.checkpoint")
        if not options.output.parent.is_dir() or options.output.is_dir():
            raise Refusal(f"{options.output} cannot be written: it has to be a file in a folder that exists.")
        use_own_gpu()
        self.program = saving.load(options.graph)
        size = options.batch_size or _recorded_batch_size(Stepper(self.program))
        self.reader = CachedReader(None, options.cache, size, options.shuffle, seed=options.seed)
        with open(options.graph, "rb") as file:
            # What a checkpoint, and every other worker, has to agree on.
            self.job = {
                "format": _FORMAT,
                "graph": hashlib.file_digest(file, "sha256").hexdigest(),
                "number of batches": len(self.reader),
                "batch size": size,
                "shuffle": options.shuffle,
                "seed": options.seed,
                "number of workers": self.count,
            }
        if self.count > 1:
            if gpu := gpu_of(self.program):
                torch.cuda.set_device(gpu)
            join_torchrun(backend_for(self.program))
        self.replica = Replica(self.program, (), options.seed, options.assume)
        self._said_nan = False
        self.streams = streams.of_nodes(self.program.nodes)

    def run(self) -> None:
        replica, options, size = self.replica, self.options, self.replica.stepper.size
        done, (cache, first_epoch) = self._resume(), self.reader._epoch()
        epochs = itertools.chain([first_epoch], (self.reader._epoch()[1] for _ in range(options.epochs - 1)))
        all_rounds = (round for rows in epochs for round in rounds(rows, self.count, size))
        total = options.epochs * sum(1 for _ in rounds(range(len(self.reader)), self.count, size))
        if done > total:
            raise Refusal(
                f"{self.checkpoint} is at step {done}, and this run has {total}. Ask for more epochs."
            )
        remaining = itertools.islice(all_rounds, done, None)
        for round in tqdm(
            remaining, initial=done, total=total, unit="step", disable=replica.rank > 0 or None
        ):
            rows, share = round.turn(replica.rank)
            self._step([cache.batch(numbers) for numbers in rows], share, done)
            done += 1
            if done % options.checkpoint_every == 0 and done < total:
                self._save_checkpoint(done)
        if left_over := len(self.reader) % size:
            say_left_over(replica.stepper, left_over)
        replica.stepper.assumed.warn()
        self._finish(done)

    def _step(self, batches: list[object], share: float, number: int) -> None:
        where = f"This was on the worker of rank {self.replica.rank} (of {self.count}), in step {number}."
        try:
            self.replica.step(batches, share)
        except Stopped as stop:
            raise Refusal(
                f"{stop if stop.failure.node.sends else explain_failure(stop.failure)}\n{where}"
            ) from None
        except Refusal as refusal:
            raise Refusal(f"{refusal}\n{where}") from None
        spoiled = self.replica.stepper.spoiled
        if spoiled and share and (report := of_replay(Incident(*spoiled))) and not self._said_nan:
            self._said_nan = True
            tqdm.write(f"{report}\n{where}")

    def _save_checkpoint(self, done: int) -> None:
        own = self._from_all((self.replica.state.own(), [state for _, state in streams.save(self.streams)]))
        # One on each machine, since any of them may come back as the first.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            state = self.replica.state.snapshot()
            mail.write({"job": self.job, "done": done, "state": state, "own": own}, self.checkpoint)

    def _resume(self) -> int:
        """Go on from the latest checkpoint on any machine. Returns how many rounds are done."""
        found = self._read_checkpoint()
        reports = self._from_all((self.job, found and found["job"], found["done"] if found else 0))
        for rank, (job, saved_job, _) in enumerate(reports):
            if other := _difference(self.job, job):
                raise Refusal(
                    f"The worker of rank {rank} has another {other}. Give all the same files and options."
                )
            if saved_job and (other := _difference(self.job, saved_job)):
                raise Refusal(
                    f"{self.checkpoint} is from a run with another {other}. Delete it to start afresh."
                )
        done, source = max((done, rank) for rank, (_, _, done) in enumerate(reports))
        if not done:
            return 0
        box: list[Any] = [found]
        if self.count > 1:
            dist.broadcast_object_list(box, source)
        self.replica.state.restore(box[0]["state"])
        own, drawn = box[0]["own"][self.replica.rank]
        self.replica.state.restore_own(own)
        streams.restore(list(zip(self.streams, drawn)))
        if self.replica.rank == 0:
            print(f"Going on from step {done}, in {self.checkpoint}.", flush=True)
        return done

    def _read_checkpoint(self) -> dict[str, Any] | None:
        if not self.checkpoint.exists():
            return None
        try:
            found = mail.read(self.checkpoint)
            return {key: found[key] for key in ("job", "done", "state", "own")}
        except Exception as error:
            reason = f"{type(error).__name__}: {error!s:.100}"
            raise Refusal(f"{self.checkpoint} is damaged ({reason}). Delete it to start afresh.") from None

    def _finish(self, done: int) -> None:
        if self.replica.rank == 0:
            saving.save(self.program, self.options.output)
            print(f"Trained for {done} steps, and wrote {self.options.output}.", flush=True)
        if self.count > 1:
            dist.barrier()
            dist.destroy_process_group()
        self.checkpoint.unlink(missing_ok=True)

    def _from_all(self, item: object) -> list[Any]:
        items = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item)
        return items


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    return next((key for key, item in ours.items() if theirs.get(key) != item), None)


def _recorded_batch_size(stepper: Stepper) -> int:
    sizes = {field.value.shape[0] for field in stepper.step.fields if field.value.shape}
    if len(sizes) != 1 or not isinstance(size := sizes.pop(), int):
        raise Refusal("This graph does not say how many samples a batch has. Give `--batch-size`.")
    return size
