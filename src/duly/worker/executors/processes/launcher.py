"""Starting and ending process slots: by a fork where that is safe, and else by a fresh import."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import msgspec

from duly.client.core import Core
from duly.runtime import logs, timing
from duly.worker.executors.processes.fork_safety import Inheritance
from duly.worker.executors.processes.fork_server import ForkServer, ServerGone, socket_pair
from duly.worker.executors.processes.messages import Leave, SlotSettings, decode
from duly.worker.messages import Channel
from duly.worker.other_processes import (
    describe_exit,
    kill_descendants,
    kill_group,
    kill_tree,
    memory_of,
)

_SLOT_MODULE = "duly.worker.executors.processes.slot"


class SlotProcess:
    def __init__(
        self, pid: int, channel: Channel, lifeline: int, wait: Callable[[], int], shared: int
    ) -> None:
        self.pid = pid
        self.channel = channel
        self.jobs_run = 0
        self.max_jobs: int | None = None
        self._lifeline = lifeline
        self._wait = wait
        self._shared = shared
        self._ends_subprocesses = False

    def memory(self) -> int:
        """Not counting what a fork began with, which it has in common with its child."""
        return max(0, memory_of(self.pid) - self._shared)

    def end_subprocesses(self) -> None:
        """Those that have lost their parent can't be found, and end when it is closed."""
        kill_descendants(self.pid)
        self._ends_subprocesses = True

    def close(self) -> None:
        """Lets it call the app's stop hooks first."""
        self.channel.send(Leave())
        try:
            while self.channel.receive(timing.GRACE):
                pass
        except TimeoutError:
            logs.warning("a process slot was killed: it would not exit", pid=self.pid)
        if self._ends_subprocesses:
            kill_group(self.pid)
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self._reap()

    def kill(self) -> str:
        """With its subprocesses. If it was dead already, says how it ended."""
        kill_tree(self.pid)
        return self._reap()

    def _reap(self) -> str:
        self.channel.close()
        os.close(self._lifeline)
        try:
            return describe_exit(self._wait())
        except ServerGone:
            return "its process ended"


class Launcher:
    def __init__(self, settings: SlotSettings) -> None:
        self.settings = settings
        self._server: ForkServer | None = None

    @property
    def forks(self) -> bool:
        return self._server is not None

    def start_fork_server(self, core: Core, before_import: set[int], unwanted: list[int]) -> None:
        """Call it before this process starts a thread or runs a hook."""
        from duly.worker.executors.processes.slot import Slot  # Which is also run as a module.

        def serve(channel_socket: int) -> bool:
            return Slot(core, self.settings, Channel(channel_socket, decode)).serve()

        core.disconnect()
        inheritance = Inheritance(before_import)
        if not (obstacle := inheritance.prepare()):
            server = ForkServer(inheritance, serve, unwanted)
            if not (obstacle := inheritance.native_thread()):
                self._server = server
                return
            server.close()
        is_costly = any(queue.max_jobs for queue in core.catalog.queues.values())
        logs.log(
            logging.WARNING if is_costly else logging.INFO,
            "each process slot imports the app, since it can't be forked",
            reason=obstacle,
            fix="Open connections and start threads in a worker_start hook, or at first use.",
        )

    def launch(self) -> SlotProcess:
        with ExitStack() as ours, ExitStack() as theirs:
            our_socket, their_socket = (end.detach() for end in socket_pair())
            ours.callback(os.close, our_socket)
            theirs.callback(os.close, their_socket)
            their_lifeline, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, their_lifeline)
            ends = their_socket, their_lifeline
            pid, wait, shared = self._fork(*ends) or self._spawn(*ends)
            ours.pop_all()
        return SlotProcess(pid, Channel(our_socket, decode), lifeline, wait, shared)

    def close(self) -> None:
        if server := self._server:
            server.close()

    def _fork(self, *ends: int) -> tuple[int, Callable[[], int], int] | None:
        if not (server := self._server):
            return None
        try:
            pid = server.fork(*ends)
        except ServerGone:
            self._server = None
            server.close()
            logs.error("the fork server died: each process slot now imports the app")
            return None
        return pid, partial(server.wait, pid), memory_of(server.pid)

    def _spawn(self, *ends: int) -> tuple[int, Callable[[], int], int]:
        settings = self.settings
        command = [sys.executable, "-P", "-m", _SLOT_MODULE, msgspec.json.encode(settings).decode()]
        process = subprocess.Popen(
            [*command, *map(str, ends)],
            pass_fds=[*ends, settings.table_file, settings.rpc_socket],
            cwd=settings.folder,
            start_new_session=True,
        )
        return process.pid, process.wait, 0
