"""A worker that a notebook started: `python -m nbkit.parallel.worker`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbkit.data.store import open_cache
from nbkit.explain.answers import of_replay
from nbkit.explain.failures.rules import explain_failure
from nbkit.explain.report import Incident, Report
from nbkit.graph.errors import Refusal
from nbkit.observe.trace import Stopped
from nbkit.observe.trainings import Pulse, Trainings
from nbkit.parallel import mail, messages
from nbkit.parallel.messages import Checkpoint, Done, Failed, Job, Progress, Refused, Spoiled, Told
from nbkit.parallel.processes import use_own_gpu
from nbkit.parallel.replica import Replica, backend_for, gpu_of
from nbkit.replay.fit import Rows
from nbkit.store import saving

# Seconds between two messages to the notebook, and at least between two checkpoints.
_REPORT_EVERY, _CHECKPOINT_EVERY = 0.2, 2.0
# Checkpoints may take one part in this many of the time.
_CHECKPOINT_COST = 30


class Worker:
    def __init__(self, store: dist.Store, rank: int, count: int) -> None:
        self.store, self.rank = store, rank
        self.inbox, self.outbox = mail.Mailbox(store, f"to {rank}"), mail.Mailbox(store, f"from {rank}")
        self.job: Job = self.inbox.receive()
        self.program = saving.load(Path(self.job.folder, messages.GRAPH))
        if gpu := gpu_of(self.program):
            torch.cuda.set_device(gpu)
        dist.init_process_group(backend_for(self.program), store=store, rank=rank, world_size=count)
        values = list(self.program.producer)
        self.replica = Replica(
            self.program, [values[at] for at in self.job.fetched], self.job.seed, self.job.assume
        )
        self.pulse = Pulse(Trainings(), self.replica.stepper.program)
        self.steps = 0
        self.columns = [Rows() for _ in self.job.fetched]
        self.next_report, self.next_checkpoint = 0.0, time.monotonic() + _CHECKPOINT_EVERY

    def run(self) -> None:
        try:
            self._train()
        except Stopped as stop:
            if stop.failure.node.sends:
                raise
            self.outbox.send(Failed(self._told(explain_failure(stop.failure))))
        except Refusal as refusal:
            self.outbox.send(Refused(self.steps, str(refusal)))
        else:
            self._report()
            self._checkpoint()
            self.outbox.send(Done(list(self.replica.stepper.assumed.lines)))
        # The notebook ends all workers together, so that none of them takes an exit for a failure.
        self.store.wait(["never"])

    def _train(self) -> None:
        stepper, spoiled = self.replica.stepper, False
        observers = [self.pulse] if self.rank == 0 else []
        for batches, share in self._turns():
            for column, result in zip(self.columns, self.replica.step(batches, share, *observers) or ()):
                column.add(result)
            if stepper.spoiled and share and not spoiled:
                spoiled = True
                if report := of_replay(Incident(*stepper.spoiled)):
                    self.outbox.send(Spoiled(self._told(report)))
            self.steps += len(batches) == stepper.size
            if (now := time.monotonic()) > self.next_report:
                self._report()
                if self.rank == 0 and self.store.check([messages.STOP]):
                    return
                if now > self.next_checkpoint:
                    self._checkpoint()

    def _turns(self) -> Iterator[tuple[list[Any], float]]:
        cache = self.job.cache and open_cache(Path(self.job.cache))
        while turns := self.inbox.receive().turns:
            for batches, share in turns:
                yield [cache.batch(rows) for rows in batches] if cache else batches, share

    def _report(self) -> None:
        self.outbox.send(Progress(self.steps, [column.result() for column in self.columns]))
        self.columns = [Rows() for _ in self.columns]
        self.next_report = time.monotonic() + _REPORT_EVERY

    def _checkpoint(self) -> None:
        start = time.monotonic()
        if self.rank == 0:
            checkpoint = Checkpoint(self.steps, self.replica.state.snapshot(), self.pulse.history)
            mail.write(checkpoint, Path(self.job.folder, messages.CHECKPOINT))
        self.next_checkpoint = start + max(_CHECKPOINT_EVERY, _CHECKPOINT_COST * (time.monotonic() - start))

    def _told(self, report: Report) -> Told:
        nodes = self.program.nodes
        position = nodes.index(report.node) if report.node in nodes else None
        return Told(self.steps, str(report), str(report.full), position)


if __name__ == "__main__":
    use_own_gpu()
    joined = mail.join_store(int(os.environ["MASTER_PORT"]))
    Worker(joined, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])).run()
