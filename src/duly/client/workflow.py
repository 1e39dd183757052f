"""Building a graph of jobs, and following it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from duly.client import enqueue
from duly.client.core import Core
from duly.client.enqueue import Call, EnqueueBatch
from duly.client.handle import Handle
from duly.features import workflows
from duly.features.entries import Entry, make_entry
from duly.features.workflows import FlowState, Graph, WorkflowStatus, step_id
from duly.model.errors import InvalidArguments, JobFailed
from duly.model.finalizers import retake_keys
from duly.model.jobs import Metadata, State, Step, read_meta, storable
from duly.model.keys import WORKFLOW
from duly.runtime.operations import Blocking, Operation
from duly.stores.requests import read_record


@dataclass(frozen=True)
class Failed:
    """Takes the place in `inputs` of a parent that has no result."""

    id: str
    job: str
    error: str


class WorkflowHandle:
    """Names a workflow. Keep its `id` to get the handle back from `app.get_workflow`."""

    id: str

    def __init__(self, core: Core, flow_id: str) -> None:
        self._core = core
        self.id = flow_id

    def __repr__(self) -> str:
        return f"Workflow({self.id!r})"

    def state(self) -> FlowState:
        """It is `held` while a step is dead, or waits for one that was cancelled."""
        return self._core.run(self._state())

    async def astate(self) -> FlowState:
        return await self._core.arun(self._state())

    def counts(self) -> Counter[State]:
        """How many steps are in each state. One that was purged is `unknown`."""
        return self._core.run(self._counts())

    async def acounts(self) -> Counter[State]:
        return await self._core.arun(self._counts())

    def steps(self) -> Sequence[Handle[Any]]:
        return self._core.run(self._steps())

    async def asteps(self) -> Sequence[Handle[Any]]:
        return await self._core.arun(self._steps())

    def held_by(self) -> Sequence[Handle[Any]]:
        return self._core.run(self._held_by())

    async def aheld_by(self) -> Sequence[Handle[Any]]:
        return await self._core.arun(self._held_by())

    def cancel(self, reason: str = "its workflow was cancelled") -> bool:
        """Cancel every step that is not done. Returns False if there was none."""
        return self._core.run(self._cancel(reason))

    async def acancel(self, reason: str = "its workflow was cancelled") -> bool:
        return await self._core.arun(self._cancel(reason))

    def _state(self) -> Operation[FlowState]:
        status = yield from self._status()
        return status.state if status else "unknown"

    def _counts(self) -> Operation[Counter[State]]:
        if not (status := (yield from self._status())):
            return Counter()
        return status.counts + Counter({State.UNKNOWN: status.flow.steps - len(status.jobs)})

    def _steps(self) -> Operation[Sequence[Handle[Any]]]:
        yield from self._relay()
        flow = yield from workflows.flow_of.operation(self.id)
        return [Handle(self._core, step_id(self.id, n)) for n in range(flow.steps if flow else 0)]

    def _held_by(self) -> Operation[Sequence[Handle[Any]]]:
        status = yield from self._status()
        return [Handle(self._core, job_id) for job_id in (status.holders if status else ())]

    def _cancel(self, reason: str) -> Operation[bool]:
        yield from self._relay()
        return (yield from workflows.cancel.operation(self.id, reason))

    def _status(self) -> Operation[WorkflowStatus | None]:
        yield from self._relay()
        return (yield from workflows.read.operation(self.id))

    def _relay(self) -> Operation[None]:
        """Stores the workflow, if it is waiting in a framework's outbox."""
        if (outbox := self._core.outbox) and not (yield from read_record(WORKFLOW + self.id)):
            yield Blocking(lambda _: outbox.relay(self.id))


def find_workflow(core: Core, flow_id: str) -> Operation[WorkflowHandle | None]:
    handle = WorkflowHandle(core, storable(str(flow_id), 100))
    yield from handle._relay()
    return handle if (yield from read_record(WORKFLOW + handle.id)) else None


class Workflow(WorkflowHandle):
    """Nothing is stored until `start`, which stores every step or none."""

    def __init__(self, core: Core, name: str, keep: float) -> None:
        self._graph = Graph()
        super().__init__(core, self._graph.id)
        self._name = name
        self._keep = keep
        self._calls: list[Call] = []
        self._numbers: dict[str, int] = {}
        self._started = False

    def add(
        self, call: Call, *, after: Handle[Any] | Iterable[Handle[Any]] = (), always: bool = False
    ) -> Handle[Any]:
        """Add a step that runs once those in `after` are done, or with `always`, have ended."""
        self._check_unstarted()
        enqueue.check_call(self._core, call)
        if call._options.idempotency_key or call._options.connection is not None:
            raise InvalidArguments(
                "A step can't have its own idempotency_key= or connection=, since a workflow is "
                "stored whole. Give connection= to start()."
            )
        if call._options.group:
            raise InvalidArguments("A step can't have group=. Put steps in order with after=.")
        parents = after if isinstance(after, Iterable) else [after]
        numbers = [self._number(parent) for parent in parents]
        job_id = self._graph.add(numbers, bool(always), bool(call._definition.limits))
        self._numbers[job_id] = len(self._calls)
        self._calls.append(call)
        return Handle(self._core, job_id)

    def start(self, *, connection: object = None) -> WorkflowHandle:
        """With `connection`, the workflow is part of that connection's transaction."""
        enqueue.deliver(self._core, self._batch(connection))
        self._started = True
        return self

    async def astart(self, *, connection: object = None) -> WorkflowHandle:
        await enqueue.adeliver(self._core, self._batch(connection))
        self._started = True
        return self

    def _number(self, parent: object) -> int:
        if not isinstance(parent, Handle) or parent.id not in self._numbers:
            raise InvalidArguments(
                f"after= has {parent!r:.60}, which is not a step of this workflow. "
                "Give it what this workflow's add() returned."
            )
        return self._numbers[parent.id]

    def _check_unstarted(self) -> None:
        if self._started:
            raise InvalidArguments("This workflow has started. Make another with app.workflow().")

    def _batch(self, connection: object) -> EnqueueBatch:
        self._check_unstarted()
        if not self._calls:
            raise InvalidArguments("This workflow has no steps. Add one with flow.add(...).")
        graph, entries = self._graph, []
        keep = max(self._keep, *(call._definition.keep or 0 for call in self._calls))
        records = graph.records(self._name or self._calls[-1]._definition.name, keep)
        for job_id, number in self._numbers.items():
            call, lane = self._calls[number], graph.lanes[number]
            # A step with parents takes no unique key: while blocked, it would suppress equal jobs.
            job = replace(call._definition, unique=None) if lane else call._definition
            job = replace(job, debounce=None) if job.debounce else job  # Its arguments are its own.
            meta = Metadata(step=graph.steps[number])
            insert = make_entry(job_id, job, call._payload, call._options, meta).insert
            insert.lane = lane or insert.lane
            entries.append(Entry(job_id, insert))
            if job.unique:  # A step always runs. Later equal enqueues return its handle.
                records += retake_keys(job_id, read_meta(insert.meta))
        by_key = {put.key: put for put in records}
        return EnqueueBatch(self._calls, entries, connection, list(by_key.values()))


def inputs_of(core: Core, step: Step) -> list[Any]:
    return core.run(read_inputs(core, step))


def read_inputs(core: Core, step: Step) -> Operation[list[Any]]:
    ids = [step_id(step.flow, number) for number in step.parents]
    jobs = {job.id: job for job in (yield from workflows.read_steps(step.flow, step.parents))}
    inputs: list[Any] = []
    for job_id in ids:
        job = jobs.get(job_id)
        if job and job.state == "done":
            try:
                inputs.append(Handle(core, job_id)._result(job))
            except JobFailed as failure:
                if not step.always:
                    raise
                inputs.append(Failed(job_id, job.name, str(failure)))
        elif job:
            meta = read_meta(job.meta)
            error = meta.cancel.reason if meta.cancel else meta.error
            inputs.append(Failed(job_id, job.name, error or ""))
        else:
            inputs.append(Failed(job_id, "", "It was purged."))
    return inputs
