"""A child as its supervisor sees it."""

import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum, auto
from functools import partial
from queue import SimpleQueue

from duly.runtime import shared_memory, timing
from duly.worker.maintenance.lost_runs import LastSeen
from duly.worker.messages import Assignment, Channel, DumpStacks, Halt, Health, Order
from duly.worker.other_processes import describe_exit, kill_group, kill_tree, memory_of
from duly.worker.run_counts import Journal
from duly.worker.running_jobs import RunningJob, RunningJobs
from duly.worker.supervisor.thread_states import ThreadStates
from duly.worker.supervisor.watchdog import Watchdog


class Phase(IntEnum):
    IMPORTING = auto()
    LOADED = auto()  # It has imported the app, and waits for a lease.
    ASSIGNED = auto()  # It is running the app's start hooks.
    STARTED = auto()
    RETIRING = auto()  # It takes no more jobs, and its replacement may start.


class Child:
    def __init__(
        self,
        app: str,
        log_level: int,
        watcher: str,
        on_report: Callable[["Child", object], None],
        on_exit: Callable[["Child"], None],
    ) -> None:
        self.phase = Phase.IMPORTING
        self.index: int | None = None  # Which of the worker's --processes it is. A spare has none.
        self.is_quarantine = False
        self.interpreter_data = 0
        self.watchdog: Watchdog | None = None
        self.owner = ""
        self.health = Health(is_claiming=False)
        self.was_stopped = False  # By the supervisor, so its death is not a crash.
        self.elsewhere: set[str] = set()  # The jobs that it counts as running in other processes.
        # The ids and versions of its jobs that have changed in the store, and of those read since.
        self.changed: set[tuple[str, int]] = set()
        self.checked: set[tuple[str, int]] = set()
        self._kill_at = math.inf
        self._table: RunningJobs | None = None
        with ExitStack() as ours, ExitStack() as theirs:

            def share(our_end: int, their_end: int) -> tuple[int, int]:
                ours.callback(os.close, our_end)
                theirs.callback(os.close, their_end)
                return our_end, their_end

            messages, their_messages = share(*(end.detach() for end in socket.socketpair()))
            self._rpc_socket, their_rpc = share(*(end.detach() for end in socket.socketpair()))
            self._lifeline, their_lifeline = share(*reversed(os.pipe()))
            self._stack_pipe, their_stacks = share(*os.pipe())
            self._table_file = shared_memory.new_file()
            ours.callback(os.close, self._table_file)
            journal_file = shared_memory.new_file()
            theirs.callback(os.close, journal_file)
            self._journal = Journal(journal_file)
            files = self._table_file, journal_file
            passed = [their_messages, their_rpc, *files, their_lifeline, their_stacks]
            # -P keeps a file of the user's, such as queue.py, from shadowing Duly's imports.
            command = [sys.executable, "-P", "-m", "duly.worker.child", app, str(log_level)]
            self._process = subprocess.Popen(
                [*command, watcher, *map(str, passed)],
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
                # Its jobs' subprocesses can then be ended with it. And it has no terminal, which
                # would stop them all if one of them read from it.
                start_new_session=True,
            )
            ours.pop_all()
        self.pid = self._process.pid
        channel = Channel(messages)
        # Sent from a thread, since a child whose GIL is held reads nothing.
        self._orders: SimpleQueue[Order | None] = SimpleQueue()

        def send_orders() -> None:
            while (order := self._orders.get()) is not None:
                channel.send(order)

        def read_reports() -> None:
            for report in channel:
                on_report(self, report)

        def await_exit() -> None:
            self._process.wait()
            on_exit(self)

        for work in (send_orders, read_reports, await_exit):
            threading.Thread(target=work, daemon=True).start()

    def assign(self, assignment: Assignment, serve: Callable[[socket.socket], None] | None) -> None:
        self._table = table = RunningJobs(self._table_file, assignment.plan.concurrency)
        states, ask = (
            ThreadStates(self.pid, self.interpreter_data),
            partial(self.send, DumpStacks()),
        )
        self.watchdog = Watchdog(self.pid, table, states, self._stack_pipe, ask)
        self.phase, self.elsewhere = Phase.ASSIGNED, set(assignment.elsewhere)
        if serve:
            rpc_socket = socket.socket(fileno=os.dup(self._rpc_socket))
            threading.Thread(target=serve, args=(rpc_socket,), daemon=True).start()
        self.send(assignment)

    def send(self, order: Order) -> None:
        if self.phase >= Phase.ASSIGNED:
            self._orders.put(order)

    def running(self) -> list[RunningJob]:
        return self._table.entries() if self._table else []

    def last_seen(self) -> LastSeen:
        """Call it once the child has exited."""
        return LastSeen(self._table.last_begun() if self._table else {}, self._journal.read())

    def memory(self) -> int:
        return memory_of(self.pid) + self.health.slot_memory

    def halt(self) -> None:
        """Tell its jobs to stop, and kill it if it does not exit in time."""
        if self.phase < Phase.ASSIGNED:
            self.kill()
        elif not self.was_stopped:
            self.send(Halt())
            self.was_stopped = True
            self.kill_within(timing.STOP_WINDOW)

    def kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._kill_at or bool(self.watchdog and self.watchdog.culprits)

    def kill(self) -> None:
        if self._process.returncode is not None:
            return
        self.was_stopped = True
        kill_tree(self.pid)

    def close(self) -> str:
        """Clean up after its exit, and say how it ended."""
        if self.was_stopped or self.running():  # Its jobs will rerun, so end their subprocesses.
            kill_group(self.pid)
        self._orders.put(None)
        for descriptor in (self._rpc_socket, self._lifeline, self._stack_pipe, self._table_file):
            os.close(descriptor)
        return describe_exit(self._process.returncode)

    def exited_cleanly(self) -> bool:
        return self._process.returncode == 0
