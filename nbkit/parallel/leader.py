"""The notebook's side of `fit(workers=n)`: it deals the batches, listens, and takes the result back."""

from __future__ import annotations

import itertools
import signal
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import PContext
from tqdm.auto import tqdm

from nbkit.data import CachedReader
from nbkit.explain.report import NodeError, Report
from nbkit.graph.errors import Refusal
from nbkit.graph.structure import leaves
from nbkit.observe.trainings import Pulse
from nbkit.parallel import mail, messages
from nbkit.parallel.messages import Checkpoint, Done, Failed, Job, Progress, Refused, Spoiled, Told, Turns
from nbkit.parallel.processes import launched
from nbkit.parallel.replica import Round, gpu_of, rounds, state_of
from nbkit.parallel.results import merged
from nbkit.replay.fit import Fetched, Interrupts, say_left_over, step_count
from nbkit.replay.stepper import Stepper
from nbkit.store import saving

# A message holds at most so many rounds, bytes or seconds of loading. So many parts wait for a worker.
_ROUNDS, _BYTES, _SECONDS, _AHEAD = 64, 2 << 20, 0.1, 8
# Seconds between two looks at the workers, and how long worker 0 gets to finish its step when asked to stop.
_POLL, _GRACE = 0.02, 3.0


class Leader:
    def __init__(self, stepper: Stepper, count: int, pulse: Pulse, assume: bool) -> None:
        self.stepper, self.count, self.pulse, self.assume = stepper, count, pulse, assume
        if gpu_of(stepper.program) and torch.cuda.device_count() < count:
            raise Refusal(
                f"{count} workers need a GPU each, and this machine has {torch.cuda.device_count()}."
            )
        # The first NaN that a worker made, with its step.
        self.spoiled: tuple[int, Report] | None = None
        self._steps = self._left_over = 0
        self._done: set[int] = set()
        # What each worker has fetched, and how many workers had a batch in each step.
        self._fetched: list[list[list[Fetched]]] = [[] for _ in range(count)]
        self._busy: list[int] = []

    def fit(self, batches: Iterable[object], epochs: int) -> list[Fetched]:
        __tracebackhide__ = True
        with tempfile.TemporaryDirectory(prefix="nbkit-fit-") as name:
            folder = Path(name)
            # This runs a startup that is still waiting, and refuses a graph that cannot leave the process.
            saving.save(self.stepper.program, folder / messages.GRAPH)
            try:
                self._train(batches, epochs, folder)
            except BaseException as error:
                raise _with_note(error, self._take_back(folder)) from error.__cause__
            self._take_back(folder)
        if self._left_over:
            say_left_over(self.stepper, self._left_over)
        elif epochs and not self._steps:
            raise ValueError("`batches` is empty, so nothing was trained.")
        return merged(self.stepper, self._fetched, self._busy)

    def _train(self, batches: Iterable[object], epochs: int, folder: Path) -> None:
        __tracebackhide__ = True
        self._store = mail.open_store()
        self._outboxes = [mail.Mailbox(self._store, f"to {rank}") for rank in range(self.count)]
        self._inboxes = [mail.Mailbox(self._store, f"from {rank}") for rank in range(self.count)]
        total = step_count(batches, self.stepper.size, 1)
        try:
            with (
                launched("nbkit.parallel.worker", self.count, self._store.port, folder) as self._processes,
                tqdm(total=total and -(-total // self.count) * epochs, unit="step") as self._bar,
            ):
                self._lead(batches, epochs, folder)
        finally:
            # That closes its socket, even if a traceback keeps this object.
            del self._store, self._outboxes, self._inboxes
            # The next `fit` has another seed.
            torch.randint(2**62, (), device="cpu")

    def _lead(self, batches: Iterable[object], epochs: int, folder: Path) -> None:
        __tracebackhide__ = True
        # From a copy of the stream, so that a loader shuffles as it would with one worker.
        seed = torch.randint(2**62, (), device="cpu", generator=torch.default_generator.clone_state())
        values = list(self.stepper.program.producer)
        cache = str(batches._path) if type(batches) is CachedReader else None
        job = Job(str(folder), [values.index(v) for v in self.stepper.fetched], int(seed), self.assume, cache)
        try:
            self._tell_all(job)
            self._deal(round for _ in range(epochs) for round in self._rounds(batches))
            self._tell_all(Turns([]))
            while len(self._done) < self.count:
                self._listen(_POLL)
        except KeyboardInterrupt:
            self._store.set(messages.STOP, "")
            self._tell_all(Turns([]))
            self._await_last_checkpoint()
            raise

    def _rounds(self, batches: Iterable[object]) -> Iterator[Round[Any]]:
        plain = batches._epoch()[1] if type(batches) is CachedReader else map(messages.plain_batch, batches)
        for round in rounds(plain, self.count, self.stepper.size):
            if len(round.groups[0]) == self.stepper.size:
                self._busy.append(len(round.groups))
            else:
                self._left_over = len(round.groups[0])
            yield round

    def _deal(self, remaining: Iterator[Round[Any]]) -> None:
        __tracebackhide__ = True
        while dealt := _some(remaining):
            self._listen(0)
            while max(map(len, self._outboxes)) >= _AHEAD:
                self._listen(_POLL)
            with Interrupts() as interrupts, interrupts:
                for rank, outbox in enumerate(self._outboxes):
                    outbox.send(Turns([round.turn(rank) for round in dealt]))

    def _tell_all(self, message: Job | Turns) -> None:
        for outbox in self._outboxes:
            outbox.send(message)

    def _listen(self, seconds: float) -> None:
        """Take in what the workers have said, and raise if one of them cannot go on."""
        __tracebackhide__ = True
        time.sleep(seconds)
        for rank, inbox in enumerate(self._inboxes):
            while message := inbox.receive(wait=False):
                self._hear(rank, message)
        _check_alive(self._processes)

    def _hear(self, rank: int, message: object) -> None:
        __tracebackhide__ = True
        match message:
            case Progress(steps, columns):
                self._fetched[rank].append(columns)
                self._bar.update(max(steps - self._steps, 0))
                self._steps = max(steps, self._steps)
            case Spoiled(told) if self.spoiled is None or told.step < self.spoiled[0]:
                self.spoiled = told.step, self._report(rank, told)
            case Failed(told):
                raise NodeError(self._report(rank, told))
            case Refused(step, text):
                raise Refusal(f"{text}\n{self._where(rank, step)}")
            case Done(assumed):
                self.stepper.assumed.lines.update(dict.fromkeys(assumed))
                self._done.add(rank)

    def _await_last_checkpoint(self) -> None:
        deadline = time.monotonic() + _GRACE
        while self._steps and time.monotonic() < deadline and self._processes.wait(0) is None:
            if isinstance(self._inboxes[0].receive(wait=False), Done):
                return
            time.sleep(_POLL)

    def _take_back(self, folder: Path) -> str:
        """Give the notebook's model the last whole state, and say which that is."""
        if not (path := folder / messages.CHECKPOINT).exists():
            return "The workers have ended. The model and its optimizer are as they were before `fit`."
        with Interrupts() as interrupts, interrupts:
            checkpoint: Checkpoint = mail.read(path)
            state_of(self.stepper).restore(checkpoint.state)
            self.pulse.history = checkpoint.history
        return f"The workers have ended. The model and its optimizer are as after {checkpoint.steps} steps of `fit`."

    def _report(self, rank: int, told: Told) -> Report:
        node = None if told.node is None else self.stepper.program.nodes[told.node]
        where = self._where(rank, told.step)
        return Report(f"{told.text}\n{where}", node, f"{told.full}\n{where}")

    def _where(self, rank: int, step: int) -> str:
        return f"This was on the worker of rank {rank} (of {self.count}), in step {step} of `fit`."


def _some(remaining: Iterator[Round[Any]]) -> list[Round[Any]]:
    """The rounds for one message."""
    dealt, size, deadline = [], 0, time.monotonic() + _SECONDS
    for round in itertools.islice(remaining, _ROUNDS):
        dealt.append(round)
        size += sum(tensor.numel() * tensor.itemsize for tensor in leaves(round.groups[0], torch.Tensor))
        if size > _BYTES or time.monotonic() > deadline:
            break
    return dealt


def _check_alive(processes: PContext) -> None:
    __tracebackhide__ = True
    if (ended := processes.wait(0)) is None:
        return
    # Once one has gone, the others fail on their next message to it, or the launcher ends them.
    order = {-signal.SIGTERM: 2, 1: 1}
    rank, failure = min(ended.failures.items(), key=lambda item: order.get(item[1].exitcode, 0))
    said = Path(ended.stderrs[rank]).read_text(errors="replace").splitlines()[-8:]
    if failure.exitcode < 0:
        hint = ", as happens when memory runs out" if failure.signal_name() == "SIGKILL" else ""
        how = f"was killed by {failure.signal_name()}{hint}."
    else:
        how = f"ended with status {failure.exitcode}."
    raise RuntimeError("\n".join([f"The worker of rank {rank} {how}", *said]))


def _with_note(error: BaseException, note: str) -> BaseException:
    if isinstance(error, NodeError):
        # IPython shows the report in place of the exception, and so none of its notes.
        return NodeError(Report(f"{error.report}\n{note}", error.node, f"{error.report.full}\n{note}"))
    if isinstance(error, Refusal):
        return Refusal(f"{error}\n{note}")
    error.add_note(note)
    return error
