"""A child's life: import the app, wait for an assignment, run jobs, exit.

A child is a fresh interpreter, not a fork, so no connection or lock of the app's is ever shared.
"""

import gc
import os
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from duly.client.core import Core
from duly.client.loading import load_app
from duly.features.crashes import safe_error
from duly.model.errors import Error
from duly.runtime import logs
from duly.worker import problems, process_setup, release, stacks, store_rpc
from duly.worker.dispatcher.dispatcher import Dispatcher, Wake
from duly.worker.executors import event_loop
from duly.worker.executors.processes.fork_safety import open_descriptors
from duly.worker.executors.processes.launcher import Launcher
from duly.worker.executors.processes.messages import SlotSettings
from duly.worker.executors.slots import Slots
from duly.worker.executors.start_up import run_start_hooks
from duly.worker.messages import (
    Assignment,
    Channel,
    DumpStacks,
    Failed,
    Finished,
    Loaded,
    Started,
)
from duly.worker.run_counts import Journal
from duly.worker.running_jobs import RunningJobs


def main() -> NoReturn:
    app, level, watcher, *numbers = sys.argv[1:]
    passed = [*map(int, numbers)]
    channel_socket, rpc_socket, table_file, journal_file, lifeline, stack_pipe = passed
    for descriptor in passed:
        os.set_inheritable(descriptor, False)
    channel, inbox = Channel(channel_socket), SimpleQueue[object]()
    survive_signals = partial(process_setup.survive_signals, partial(inbox.put, Wake.TERMINATED))
    process_setup.die_with_parent(lifeline)
    survive_signals()
    process_setup.prepare_for_jobs()

    folder, before_import = str(Path.cwd()), open_descriptors()
    core = _load(app, channel)
    survive_signals()  # Again, in case the app installed handlers of its own.
    logs.set_up(int(level))

    orders = iter(channel)
    assignment = next(orders, None)
    assert isinstance(assignment, Assignment)
    plan, owner = assignment.plan, assignment.owner
    launcher = Launcher(
        SlotSettings(app, folder, int(level), owner, plan, table_file, rpc_socket),
    )
    if _expects_process_slots(core, assignment):
        private = [channel_socket, journal_file, lifeline, stack_pipe]
        launcher.start_fork_server(core, before_import, private)

    stacks.dump_on_signal(stack_pipe)
    threading.Thread(target=_forward, args=(orders, inbox, stack_pipe), daemon=True).start()
    source = store_rpc.job_source(core.store, owner, plan.has_brokers, rpc_socket)
    try:
        start_up = run_start_hooks(core.hooks["worker_start"], event_loop.wait)
    except Error as error:
        _fail(channel, str(error))
    start_up.copy().run(problems.start, core, is_process_slot=False)
    slots = Slots(core, start_up, RunningJobs(table_file, plan.concurrency), launcher, inbox.put)
    dispatcher = Dispatcher(core, source, assignment, slots, Journal(journal_file), channel, inbox)
    channel.send(Started())

    stop_watching = None if assignment.is_quarantine else pkgutil.resolve_name(watcher)(core)
    dispatcher.run()
    channel.send(Finished())
    if stop_watching:
        stop_watching()
    dispatcher.finish_reports()
    slots.processes.close()
    dispatcher.reporter.hooks.call("worker_stop")
    problems.flush(core)  # Exit functions wait for every thread that a job has left.
    sys.exit(0)


def _load(app: str, channel: Channel) -> Core:
    started = time.monotonic()
    try:
        core = load_app(app)
        core.open_store()
        for definition in core.definitions.values():
            definition.signature.check()
    except Error as error:
        _fail(channel, str(error), _store_so_far())
    took = time.monotonic() - started
    folders = release.folders_of(core)
    channel.send(Loaded(core.url, core.namespace, core.catalog, took, folders, core.history))
    return core


def _store_so_far() -> tuple[str, str] | None:
    """An import that fails has often made its App, which the traceback still keeps alive."""
    stores = {(it.url, it.namespace) for it in gc.get_objects() if type(it) is Core}
    return stores.pop() if len(stores) == 1 else None


def _expects_process_slots(core: Core, assignment: Assignment) -> bool:
    """If one is needed after all, it imports the app."""
    served = set(assignment.plan.queue_names)
    isolated = {job.queue for name in assignment.isolated if (job := core.definitions.get(name))}
    declared = {name for name in core.catalog.queues if "process" in core.catalog.isolations(name)}
    return assignment.is_quarantine or bool(served & (isolated | declared))


def _forward(orders: Iterator[object], inbox: SimpleQueue[object], stack_pipe: int) -> None:
    for order in orders:
        if isinstance(order, DumpStacks):  # Here, since the dispatcher may be waiting on the store.
            stacks.dump(stack_pipe)
        else:
            inbox.put(order)


def _fail(channel: Channel, error: str, store: tuple[str, str] | None = None) -> NoReturn:
    channel.send(Failed(safe_error(error), store))
    # The supervisor ends this process once it has read why.
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
