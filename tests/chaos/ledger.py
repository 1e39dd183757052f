"""What happened, by the word of those who did it. It is a file, outside Duly."""

import json
import os
import time
from collections import defaultdict
from dataclasses import dataclass, field


def note(path, event, **details):
    line = json.dumps({"event": event, "at": time.time(), **details}) + "\n"
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, line.encode())
    os.close(descriptor)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@dataclass
class Mark:
    """That a run "reached" a wait, "did" a step or an item, or "passed" a step or a wait."""

    at: float
    what: str
    name: str
    value: object = None


@dataclass
class Span:
    """A job's run, or a call to enqueue or signal one. It has no `end` if its process died."""

    kind: str
    key: str
    node: str
    pids: list[int]  # Its process, its child's and its supervisor's.
    start: float
    end: float | None = None
    id: str = ""
    attempt: int = 1
    outcome: object = None
    marks: list[Mark] = field(default_factory=list, repr=False)


@dataclass
class Fault:
    """It harms some processes, or a node's link, or with neither, a server."""

    name: str
    start: float
    end: float
    pids: list[int] = field(default_factory=list)
    node: str = ""

    @property
    def is_on_a_server(self):
        return not self.pids and not self.node


class Ledger:
    def __init__(self, path):
        self.path = path
        self.faults = []
        self.ticks = {}  # The time of each cron job's tick, by its id.
        self._spans = defaultdict(dict)
        self._read = 0

    @property
    def runs(self):
        return list(self._spans["run"].values())

    @property
    def calls(self):
        return list(self._spans["call"].values())

    @property
    def signals(self):
        return list(self._spans["signal"].values())

    def refresh(self):
        with self.path.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            self._enter(**json.loads(line))
        return self

    def _enter(self, event, at, of="", token="", **details):
        if event == "tick":
            self.ticks[details["id"]] = details["due"]
        elif event == "mark":
            self._spans["run"][token].marks.append(Mark(at, **details))
        elif event == "start":
            self._spans[of][token] = Span(start=at, **details)
        else:
            vars(self._spans[of][token]).update(end=at, **details)
