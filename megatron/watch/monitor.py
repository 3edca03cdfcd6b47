"""Each rank's part: a context manager around the whole job, and a thread that talks to the hub."""

import gc
import math
import os
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from types import FrameType
from typing import NoReturn, Self

import torch.distributed as dist

from domino.link import Event, Launch, Link
from megatron.errors import Stopped, UserError
from megatron.launch.place import Place
from megatron.watch import verdict
from megatron.watch.hub import SURVEY_S, Hub, beat_period, shout
from megatron.watch.lines import Line, Message, Process, Welcome, call_rank_0, gather_lines
from megatron.watch.relay import Relay
from megatron.watch.verdict import Status

START_UP_S = 120  # ranks get at least this long to meet: importing torch from a busy file system is slow
STACK_DEPTH = 14
RELAYING_S = 2.0  # for an alarm to reach the hub, and its survey to reach every rank
LAUNCHER_POLL_S = 1.0  # between checks that the launcher is alive


class Monitor:
    """Ends the job when a rank fails or hangs.

    Leaving the context waits for all ranks. If some failed and others are stuck, it ends the process instead.
    """

    def __init__(
        self, place: Place, store: dist.Store, timeout_s: float, meet_s: float | None = None, stack_signal: int = 0
    ) -> None:
        self.place, self.timeout_s, self.stack_signal = place, timeout_s, stack_signal
        self.iteration, self.phase, self.stage = 0, "start-up", 0
        self.link: Link | None = None
        self.uneven_launches = 0
        self.after_hang: Callable[[bool], None] = lambda speaks: None  # `speaks`: this rank prints for all
        self.exit_signal, self.signalled = -1, False  # the signal that asks for a save, and whether it has come
        self.main = threading.get_ident()
        self.threads = [threading.Thread(target=self._report, name="monitor", daemon=True)]
        meet_s = meet_s or max(timeout_s, START_UP_S)
        if place.rank == 0:
            token, peers = gather_lines(store, place, meet_s)
            ours, theirs = socket.socketpair()
            self.line, welcome, listener = Line(ours), Welcome(token, Process.this()), None
            hub = Hub({0: (Line(theirs), welcome.hub), **peers}, timeout_s)
            self.threads.append(threading.Thread(target=hub.run, name="hub", daemon=True))
        else:
            self.line, welcome, listener = call_rank_0(store, place, meet_s)
        self.hub_process, self.relay = welcome.hub, Relay(welcome, listener, timeout_s)
        self.collected = False  # its collector has answered, so the hub expects no more heartbeats
        # Process groups must not find the addresses of an earlier start of the job.
        self.store = dist.PrefixStore(welcome.token, store)
        self.wake_reader, self.wake_writer = socket.socketpair()  # for signals and the main thread to wake `_report`
        self.requests: dict[int, str] = {}  # what each signal asks of the hub
        self.exit_message: Message | None = None
        self.status_at_failure: Status | None = None
        self.verdict: Message = {}
        self.cleanup = ExitStack()

    def at(self, iteration: int, phase: str) -> None:
        self.iteration, self.phase = iteration, phase

    def follow(self, link: Link, stage: int, uneven: Collection[str] = ()) -> None:
        """`uneven` names groups that only some ranks of the stage have. Progress is compared without their launches."""
        self.link, self.stage = link, stage

        def count(event: Event, launch: Launch | None) -> None:
            if event == "launch" and launch and launch.group in uneven:
                self.uneven_launches += 1

        if uneven:
            link.observers.append(count)

    def __enter__(self) -> Self:
        self.cleanup.enter_context(self.wake_reader)
        self.cleanup.enter_context(self.wake_writer)
        if self.stack_signal and threading.current_thread() is threading.main_thread():
            # A Python handler would not run while the main thread is stuck, but the wake-up byte is written at once.
            self.wake_writer.setblocking(False)
            self.requests[self.stack_signal] = "print_stacks"
            # When a rank dies, torchrun sends the others SIGTERM within a moment. They must live to say which it was.
            if self.place.world_size > 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                self.requests[signal.SIGTERM] = "terminated"
            for number in self.requests:
                self.cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            self.cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self.wake_writer.fileno()))
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        failure = None if error is None or (isinstance(error, SystemExit) and not error.code) else explain(error)
        if error is not None:
            frames = traceback.extract_tb(error.__traceback__)
            self.status_at_failure = replace(
                self._status(0, frames), stacks="".join(traceback.format_list(frames[-STACK_DEPTH:]))
            )
        self.exit_message = {"left": True, "error": failure}
        self.wake_writer.send(b"\0")
        with self.cleanup:
            for thread in self.threads:
                thread.join()
        if "stop" in self.verdict and self.place.world_size > 1:
            raise Stopped(self.verdict["stop"]) from error

    def _report(self) -> None:
        period = beat_period(self.timeout_s)
        tick, launcher = min(period, LAUNCHER_POLL_S), self.place.launcher
        # If a collector is lost, the ranks below it lack beats too, and the hub must have time to tell them why.
        patience_s = self.timeout_s + 2 * period + RELAYING_S
        heard = moved = beaten = time.monotonic()
        position, orphaned = None, math.inf
        with selectors.DefaultSelector() as selector, self.line.socket, closing(self.relay):
            self.relay.register(selector)
            selector.register(self.line, selectors.EVENT_READ)
            selector.register(self.wake_reader, selectors.EVENT_READ)
            while not self.verdict:
                asleep = time.monotonic()
                ready = [key.fileobj for key, _ in selector.select(tick)]
                now = time.monotonic()
                if now - asleep > period + self.timeout_s / 2:  # this process was suspended, perhaps with the whole job
                    heard = moved = now
                    self.relay.restart(now)
                if position != (position := self._position()):
                    moved = now
                if self.wake_reader in ready:
                    self._on_wake()
                # The exit signal may kill the launcher too, a moment earlier. Such a rank saves, and then stops anyway.
                if launcher and not self.signalled and not launcher.alive:
                    orphaned = min(orphaned, now)
                    if now - orphaned > tick / 2:
                        self.line.send(request="terminated", cause=verdict.ORPHANED.format(launcher.name))
                        launcher = None
                if self.relay.hear(selector, ready, now):
                    heard = now
                    self.relay.pass_on()
                    if not self.collected:
                        self.collected = True
                        self.line.send(collected=True)
                if self.line in ready:
                    heard = now
                    self._handle(self.line.receive(), now - moved)
                if not self.verdict and (self.line.closed or (self.place.rank and now - heard > patience_s)):
                    self._lose_hub()
                if now - beaten >= period - tick / 2:
                    self._beat(now - moved, self.relay.silence_s(now))
                    beaten = now

    def _beat(self, idle_s: float, silence_s: float) -> None:
        if self.relay.above:
            self.relay.above.send(beat=True)
        if not self.collected:
            self.line.send(beat=True)
        stalled = not self.exit_message and self._status(idle_s, self._frames()).stalled(self.timeout_s)
        if stalled or silence_s > self.timeout_s:
            self.line.send(alarm=True)

    def _on_wake(self) -> None:
        wakes = self.wake_reader.recv(4096)
        self.signalled |= self.exit_signal in set(wakes)
        if 0 in wakes and self.exit_message:
            self.line.send(**self.exit_message)
        for number in self.requests.keys() & wakes:
            self.line.send(request=self.requests[number])

    def _handle(self, messages: list[Message], idle_s: float) -> None:
        for message in messages:
            if "beat" in message:
                self.relay.pass_on()
            elif "survey" in message:
                self.line.send(status=asdict(self._survey(idle_s)))
            elif "finished" in message or message.get("unwound"):
                self.verdict = message
            elif "stop" in message:
                frozen = [Process(**each) for each in message.get("frozen", ())]
                self._abort(message.get("hang", False), frozen, speaks=self.place.rank == 0)

    def _lose_hub(self) -> NoReturn:
        cause = verdict.DIED if self.line.closed else verdict.SILENT.format(self.timeout_s)
        if self.place.last:
            statuses = {self.place.rank: self._survey(0)}
            shout("error: " + verdict.stall_report({0: cause}, statuses, {0: self.hub_process}))
        else:
            time.sleep(SURVEY_S)  # a launcher kills all ranks once one exits, so let the last one print first
        self._abort(True, [] if self.line.closed else [self.hub_process], speaks=self.place.last)

    def _abort(self, hang: bool, frozen: list[Process], speaks: bool) -> NoReturn:
        """The main thread may be in a call that never returns, so nothing is unwound."""
        if hang:
            dump = threading.Thread(target=self.after_hang, args=(speaks,), daemon=True)
            dump.start()
            dump.join(SURVEY_S)
        this = Process.this()
        for process in frozen:  # a stopped process ignores its launcher's SIGTERM, and would keep its GPU
            if (process.host, process.namespace) == (this.host, this.namespace) and process.pid != this.pid:
                with suppress(OSError):
                    os.kill(process.pid, signal.SIGKILL)
        self.line.socket.close()
        for thread in self.threads[1:]:
            thread.join(2 * SURVEY_S)  # the hub has more ranks to tell
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)

    def _frame(self) -> FrameType:
        return thread_frames()[self.main]

    def _frames(self) -> traceback.StackSummary:
        frames = traceback.StackSummary.extract(traceback.walk_stack(self._frame()), limit=4, lookup_lines=False)
        frames.reverse()
        return frames

    def _position(self) -> tuple[object, ...]:
        """Returns a value that is equal at two moments only if the main thread has not moved."""
        frame = self._frame()
        return self.iteration, self.phase, self.link.launched if self.link else 0, frame.f_code, frame.f_lasti

    def _status(self, idle_s: float, frames: traceback.StackSummary) -> Status:
        launch = self.link.waiting if self.link else None
        calls = [frame.name for frame in frames[-4:] if frame.filename.endswith("distributed_c10d.py")]
        if launch:
            waiting = (
                f"{launch.kind} number {launch.number} on group {launch.group} ({verdict.rank_list(launch.ranks)})"
            )
        elif frames and frames[-1].name == "require" and frames[-1].filename.endswith("agreement.py"):
            waiting = "the comparison of ranks"
        elif frames and frames[-1].filename.endswith("host_group.py"):
            waiting = "an exchange between the hosts"
        elif calls or self.exit_message:
            waiting = f"torch.distributed's {calls[0]}" if calls else "the end of the job"
        else:
            waiting = None
        launched = self.link.launched - self.uneven_launches if self.link else 0
        return Status(self.iteration, self.phase, self.stage, launched, waiting, idle_s)

    def _survey(self, idle_s: float) -> Status:
        """The status with stacks. For a main thread that has already failed, they show where it did."""
        if self.status_at_failure:
            return self.status_at_failure
        frames = thread_frames()
        text = "".join(
            f" thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident], STACK_DEPTH))
            for thread in threading.enumerate()
            if thread not in self.threads and thread.ident in frames
        )
        return replace(self._status(idle_s, self._frames()), stacks=text)


def thread_frames() -> dict[int, FrameType]:
    """Returns each thread's frame. Python 3.11's garbage collector is paused, since it could deadlock the process."""
    pausing = sys.version_info < (3, 12) and gc.isenabled()
    if pausing:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pausing:
            gc.enable()


def explain(error: BaseException) -> str:
    """Bad input needs no traceback. Anything else is a fault of ours or of the machine, and does."""
    if isinstance(error, UserError | SystemExit):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "".join(traceback.format_exception(error))
