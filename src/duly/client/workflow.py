"""Building a graph of jobs, and following it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from duly.client import enqueue, notices
from duly.client.core import Core
from duly.client.enqueue import Call, EnqueueBatch
from duly.client.handle import Handle
from duly.features import workflows
from duly.features.entries import Entry, make_entry
from duly.features.workflows import Flow, FlowState, step_id
from duly.features.workflows.counting import count_steps, state_of
from duly.features.workflows.graph import Graph, Trigger
from duly.features.workflows.keys import flow_and_shape, key_record, shape_of
from duly.features.workflows.status import with_steps
from duly.model.changes import Put
from duly.model.errors import InvalidArguments, JobFailed
from duly.model.finalizers import retake_keys
from duly.model.jobs import Metadata, State, Step, read_meta, storable
from duly.runtime.operations import Blocking, Operation
from duly.runtime.run import current_run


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
        """It is `held` while a step is dead, or waits for one that was cancelled.

        If an `on_failure` step waits on that step, it has `failed` instead.
        """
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
        """Cancel every step that is not done, failure steps too. False if there was none."""
        if was_open := self._core.run(self._cancel(reason)):
            notices.after_cancel(self._core, self.id)
        return was_open

    async def acancel(self, reason: str = "its workflow was cancelled") -> bool:
        if was_open := await self._core.arun(self._cancel(reason)):
            await notices.aafter_cancel(self._core, self.id)
        return was_open

    def _state(self) -> Operation[FlowState]:
        flow = yield from self._flow()
        return (yield from state_of(self.id, flow)) if flow else "unknown"

    def _counts(self) -> Operation[Counter[State]]:
        flow = yield from self._flow()
        return (yield from count_steps(self.id, flow)) if flow else Counter()

    def _steps(self) -> Operation[Sequence[Handle[Any]]]:
        flow = yield from self._flow()
        return [Handle(self._core, step_id(self.id, n)) for n in range(flow.steps if flow else 0)]

    def _held_by(self) -> Operation[Sequence[Handle[Any]]]:
        flow = yield from self._flow()
        holders = (yield from with_steps(self.id, flow)).holders if flow else []
        return [Handle(self._core, job_id) for job_id in holders]

    def _cancel(self, reason: str) -> Operation[bool]:
        flow = yield from self._flow()
        return bool(flow) and (yield from workflows.cancel.operation(self.id, reason))

    def _flow(self) -> Operation[Flow | None]:
        """If it waits in a framework's outbox, that stores it, or finds that its key is taken."""
        flow = yield from workflows.flow_of.operation(self.id)
        if (outbox := self._core.outbox) and not flow:
            yield Blocking(lambda _: outbox.relay(self.id))
            self.id = yield Blocking(lambda _: outbox.original(self.id))
            flow = yield from workflows.flow_of.operation(self.id)
        return flow


def find_workflow(core: Core, flow_id: str) -> Operation[WorkflowHandle | None]:
    handle = WorkflowHandle(core, storable(str(flow_id), 100))
    return handle if (yield from handle._flow()) else None


class Workflow(WorkflowHandle):
    """Nothing is stored until `start`, which stores every step or none."""

    def __init__(self, core: Core, name: str, keep: float, key: str | None = None) -> None:
        self._graph = Graph()
        super().__init__(core, self._graph.id)
        self._name = name
        self._keep = keep
        self._key = key
        self._calls: list[Call] = []
        self._handles: list[Handle[Any]] = []
        self._numbers: dict[str, int] = {}
        self._started = False

    def add(
        self,
        call: Call,
        *,
        after: Handle[Any] | Iterable[Handle[Any]] = (),
        always: bool = False,
        on_failure: bool = False,
    ) -> Handle[Any]:
        """Add a step that runs once those in `after` are done, or with `always`, have ended.

        With `on_failure` it runs only if one of them ends without a result, and the flow fails.
        """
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
        if on_failure and always:
            raise InvalidArguments(
                "A step can't have both always= and on_failure=. Keep always= to run it however "
                "its parents end, or on_failure= to run it only if one of them fails."
            )
        if on_failure and not numbers:
            raise InvalidArguments(
                "A step with on_failure= and no parents could never run. "
                "Give after= the steps whose failure it is for."
            )
        trigger: Trigger = "failure" if on_failure else "always" if always else "success"
        has_own_lane = bool(call._definition.limits or call._definition.batch)
        job_id = self._graph.add(numbers, trigger, has_own_lane)
        self._numbers[job_id] = len(self._calls)
        self._calls.append(call)
        self._handles.append(Handle(self._core, job_id))
        return self._handles[-1]

    def start(self, *, connection: object = None) -> WorkflowHandle:
        """With `connection`, the workflow is part of that connection's transaction.

        If its key is taken it stores nothing, and its handles follow the flow that has the key.
        """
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
        name, records = self._name or self._calls[-1]._definition.name, list[Put]()
        for job_id, number in self._numbers.items():
            call, lane = self._calls[number], graph.lanes[number]
            # A step with parents takes no unique key: while blocked, it would suppress equal jobs.
            job = replace(call._definition, unique=None) if lane else call._definition
            meta = Metadata(step=graph.steps[number])
            insert = make_entry(job_id, job, call._payload, call._options, meta).insert
            insert.lane = lane or insert.lane
            entries.append(Entry(job_id, insert))
            if job.unique:  # A step always runs. Later equal enqueues return its handle.
                records += retake_keys(job_id, read_meta(insert.meta))
        records += graph.records(name, keep, {entry.insert.queue for entry in entries})
        records = list({put.key: put for put in records}.values())
        batch = EnqueueBatch(self._calls, entries, connection, records)
        if self._key:
            shape = shape_of([call._definition.name for call in self._calls], graph.steps)
            key = key_record(graph.id, name, self._key, shape, keep)
            batch.records, batch.on_stored = [key, *records], partial(self._follow, key, shape)
        return batch

    def _follow(self, key: Put, shape: str) -> None:
        self.id, first_shape = flow_and_shape(key.value)
        # In a flow of another shape, a step's number could lead to the result of some other job.
        for number, handle in enumerate(self._handles if first_shape == shape else ()):
            handle.id = step_id(self.id, number)


def inputs_of(core: Core, step: Step) -> list[Any]:
    return core.run(read_inputs(core, step))


def read_inputs(core: Core, step: Step) -> Operation[list[Any]]:
    ids = [step_id(step.flow, number) for number in step.parents]
    jobs = {job.id: job for job in (yield from workflows.read_steps(step.flow, step.parents))}
    inputs: list[Any] = []
    for job_id in ids:
        job = jobs.get(job_id)
        if job and job.state == "done":
            if run := current_run.get(None):
                run._control.saved_secrets().add("", read_meta(job.meta).exact_result or "")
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
