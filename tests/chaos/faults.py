"""The faults. Each is a context that does its harm on entry, and mends it on exit."""

import signal
from contextlib import contextmanager, suppress

import psutil


def _send(number, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _family(node):
    return node.family()


def _parent(node):
    return node.family()[:1]


def _child(node):
    return _generation(node, 1)


def _slot(node):
    return _generation(node, 3)  # After the child and its fork server.


def _generation(node, depth):
    """The last process that is so far below the node's own."""
    found = node.family()[:1]
    with suppress(psutil.NoSuchProcess):
        for _ in range(depth):
            found = [child for parent in found for child in parent.children()]
        return found[-1:]
    return []


def kill(choose):
    @contextmanager
    def fault(node, record):
        _send(signal.SIGKILL, victims := choose(node))
        record.pids = [victim.pid for victim in victims] or [node.process.pid]
        yield

    return fault


def freeze(choose):
    @contextmanager
    def fault(node, record):
        _send(signal.SIGSTOP, victims := choose(node))
        record.pids = [victim.pid for victim in victims] or [node.process.pid]
        yield
        _send(signal.SIGCONT, victims)

    return fault


def on_links(harm):
    @contextmanager
    def fault(node, record):
        record.node = node.name
        for link in node.links:
            harm(link)
        yield
        for link in node.links:
            link.mend()

    return fault


@contextmanager
def crash_server(service, record):
    service.crash()
    yield
    assert service.start() is not False, "The server did not start again."


@contextmanager
def freeze_server(service, record):
    service.freeze()
    yield
    service.thaw()


LINK = {
    "cut off": on_links(lambda link: link.refuse()),
    "stall the link of": on_links(lambda link: link.stall()),
    "drop the replies to": on_links(lambda link: link.drop_replies()),
}
PROCESS = {"kill": kill(_parent), "freeze": freeze(_parent)}
WORKER = {
    "kill": kill(_family),
    "freeze": freeze(_family),
    "kill the supervisor of": kill(_parent),
    "freeze the supervisor of": freeze(_parent),
    "kill a child of": kill(_child),
    "kill a process slot of": kill(_slot),
    "freeze a child of": freeze(_child),
}
SERVER = {"crash": crash_server, "freeze": freeze_server}
