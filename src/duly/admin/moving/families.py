"""Moving jobs that last. A family is a job or a workflow, its children, and theirs.

A family is too large for one write. It is blocked from the top down and unblocked from the bottom
up, so no parent runs while a child is on the way, and nothing is unblocked until all has arrived.
Each stage can be repeated, in either direction, and finds the members afresh from the journals.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from duly.admin.moving import saved, signals, stages
from duly.admin.moving.changes import MoveLane, is_spent, moving
from duly.admin.moving.records import LockedStore
from duly.admin.moving.stages import pages_of
from duly.features import workflows
from duly.features.steps.children import detach
from duly.features.steps.closing import OVER, close
from duly.features.workflows import step_id
from duly.model.batches import batches
from duly.model.changes import Drop, Put
from duly.model.errors import Error
from duly.model.jobs import ENDED, State, StoredJob, meta_of
from duly.model.keys import IN_TRANSIT, STEPS_ENDED
from duly.runtime.operations import run
from duly.stores.protocol import PAGE

Generation = dict[str, str]  # Each job's id, and that of the job or workflow at its family's top.


@dataclass
class _Families:
    flows: list[str] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    with_steps: set[str] = field(default_factory=set)

    def only(self, tops: Collection[str]) -> "_Families":
        kept = [{i: top for i, top in it.items() if top in tops} for it in self.generations]
        flows = [flow for flow in self.flows if flow in tops]
        return _Families(flows, kept, {i for it in kept for i in it if i in self.with_steps})


class FamilyMover:
    def __init__(
        self,
        source: LockedStore,
        destination: LockedStore,
        count: Callable[[Sequence[StoredJob]], None],
    ) -> None:
        self._source, self._destination, self._count = source, destination, count

    def refuse_third_store(self) -> None:
        source, destination = self._source, self._destination
        if len(_marks(source, destination)) < len(source.store.all_records(IN_TRANSIT)):
            destination.unlock()
            raise Error(
                "A move between this store and another stopped with jobs on their way. "
                "Run that one again, in either direction, before you move them to a third store."
            )

    def finish_stopped_move(self) -> None:
        source, destination = self._source, self._destination
        signals.delete_forwarded(source, destination)
        signals.delete_forwarded(destination, source)
        self.move({*_marks(source, destination).values(), *_marks(destination, source).values()})

    def move(self, tops: Collection[str]) -> None:
        """A family with a running member is left as it was."""
        if not tops:
            return
        source, destination, busy = self._source, self._destination, set[str]()
        _mark(source, destination, {top: top for top in tops})
        families = self._block(tops, busy)
        if busy:
            _unblock(source, families.only(busy), lambda _: None)
        leaving = families.only({*tops} - busy)
        self._transfer(leaving)
        _unblock(destination, leaving, self._count)
        for end, other in (source, destination), (destination, source):
            end.apply([[Drop(IN_TRANSIT + job_id)] for job_id in _marks(end, other)])
        for end, some in (source, families.only(busy)), (destination, leaving):
            for job_id, job in _over(end, some.with_steps).items():
                run(close(job_id, job), end.store)

    def _block(self, tops: Collection[str], busy: set[str]) -> _Families:
        stores, found = (self._source.store, self._destination.store), _Families()
        generation: Generation = {}
        for top in tops:
            if flow := workflows.flow_of(stores[0], top) or workflows.flow_of(stores[1], top):
                found.flows.append(top)
                generation |= {step_id(top, number): top for number in range(flow.steps)}
                if not self._block_workflow(top):
                    busy.add(top)
            else:
                generation[top] = top
        self._block_jobs({i: top for i, top in generation.items() if i == top}, busy)
        while generation:
            found.generations.append(generation)
            # Only now that they are blocked can their journals no longer change.
            parents = {i for store in stores for i in saved.with_steps(store, generation)}
            found.with_steps |= parents
            _mark(self._source, self._destination, {i: generation[i] for i in parents})
            generation = {
                step_id(state.flow, number): generation[parent]
                for store in stores
                for parent, state in saved.gathers(store, parents)
                for number in range(state.started)
            }
            for detached in self._block_jobs(generation, busy):
                del generation[detached]
        return found

    def _block_workflow(self, flow_id: str) -> bool:
        status = workflows.read(self._source.store, flow_id)
        if not status or is_spent(status) or moving(status.jobs):
            return True
        return stages.block_workflow(self._source, self._destination, status)

    def _block_jobs(self, generation: Generation, busy: set[str]) -> set[str]:
        """Returns the ids of former children, which are no part of the family."""
        detached = set()
        for ids in batches(generation, PAGE):
            while ids:
                jobs, page = [], self._source.store.read(ids)
                running = stages.disband_batches(self._source, page)
                for job in page:
                    top = generation[job.id]
                    if job.state is State.CANCELLED or moving([job]):
                        continue
                    if job.id != top and not meta_of(job).step:
                        detached.add(job.id)
                    elif job.state is State.RUNNING or job.id in running:
                        busy.add(top)
                    elif job.id != top or job.state is not State.DONE:
                        jobs.append(job)
                if jobs := [job for job in jobs if generation[job.id] not in busy]:
                    stages.block(self._source, self._destination, jobs)
                ids = [job.id for job in jobs]  # One may have been claimed first.
        return detached

    def _transfer(self, families: _Families) -> None:
        source, destination = self._source, self._destination
        members = {i: top for it in families.generations for i, top in it.items()}
        with_steps = sorted(families.with_steps)
        destination.store.require_durable()
        _mark(destination, source, {top: top for top in members.values()})
        _mark(destination, source, {i: members[i] for i in with_steps})
        saved.copy_journals(source, destination, with_steps)
        for page in pages_of(source, members):
            stages.transfer(source, destination, moving(page))
        for page in pages_of(destination, members):
            stages.remove_cancelled(source, destination, moving(page))
        for flow_id in families.flows:
            steps = [i for i, top in families.generations[0].items() if top == flow_id]
            if any(pages_of(destination, steps)):  # One that ended before it was blocked stays.
                stages.transfer_flow_record(source, destination, flow_id)
        for some in batches(with_steps, PAGE):
            saved.remove_journals(source, destination, some)
            signals.forward(source, destination, some)


def _unblock(
    end: LockedStore, families: _Families, count: Callable[[Sequence[StoredJob]], None]
) -> None:
    first, *children = families.generations
    for generation in reversed(children):
        for page in pages_of(end, generation):
            ended = [job for job in moving(page) if MoveLane.parse(job.lane).state in ENDED]
            count(stages.unblock_children(end, ended))
    for generation in families.generations:  # So that no child of a cancelled job starts.
        over = _over(end, families.with_steps.intersection(generation))
        end.apply([[Put(STEPS_ENDED + job_id, "")] for job_id in over])
        for _, state in saved.gathers(end.store, over):
            run(detach(state), end.store)
    for generation in reversed(children):
        for page in pages_of(end, generation):
            count(stages.unblock_children(end, moving(page)))
    for page in pages_of(end, [i for i, top in first.items() if i == top]):
        count(stages.unblock(end, moving(page)))
    for flow_id in families.flows:
        count(stages.unblock_workflow(end, flow_id))
    signals.restore_wake_ups(end, sorted(families.with_steps))


def _over(end: LockedStore, ids: Collection[str]) -> dict[str, StoredJob | None]:
    over: dict[str, StoredJob | None] = dict.fromkeys(ids)
    for page in pages_of(end, ids):
        for job in page:
            if job.state in OVER:
                over[job.id] = job
            else:
                del over[job.id]
    return over


def _mark(end: LockedStore, other: LockedStore, jobs: Generation) -> None:
    """Keeps a `Closer` from these jobs, and tells a later move which families to finish."""
    end.apply([[Put(IN_TRANSIT + job_id, f"{other.id} {top}")] for job_id, top in jobs.items()])


def _marks(end: LockedStore, other: LockedStore) -> Generation:
    found = end.store.all_records(IN_TRANSIT).items()
    marks = {key.removeprefix(IN_TRANSIT): value.split(" ") for key, value in found}
    return {job_id: top for job_id, (store, top) in marks.items() if store == other.id}
