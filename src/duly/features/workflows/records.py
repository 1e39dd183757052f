"""A workflow's own record, and its steps' ids."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from duly.model.changes import Put
from duly.model.keys import WORKFLOW
from duly.runtime.operations import Operation
from duly.stores.protocol import PAGE, Store
from duly.stores.records import dump, parse
from duly.stores.requests import read_record, store_operation

FlowState = Literal["running", "held", "done", "failed", "cancelled", "unknown"]


class Flow(Struct, omit_defaults=True):
    """Its lists of steps are here, since the last release's workers drop a job's unknown fields."""

    name: str
    steps: int
    keep: float
    ended: FlowState | None = None
    queues: list[str] = []  # Of its steps. Empty if they are too many, or were never noted.
    on_failure: list[int] = []
    failure_branch: list[int] = []  # Those steps, and the ones that need their results.
    retryable: list[int] = []  # The steps that may still be retried once it has failed.
    failed_at: int | None = None  # The step that set off a failure step.

    @property
    def failed(self) -> bool:
        return self.failed_at is not None


def step_id(flow: str, number: int) -> str:
    return f"{flow}-{number:05}"


def number_of(job_id: str) -> int:
    return int(job_id.rpartition("-")[2])


@store_operation
def flow_of(flow_id: str) -> Operation[Flow | None]:
    return parse(WORKFLOW + flow_id, (yield from read_record(WORKFLOW + flow_id)), Flow)


def saved(flow_id: str, flow: Flow) -> Put:
    return Put(WORKFLOW + flow_id, dump(flow), flow.keep if flow.ended else None)


def listed(store: Store, after_id: str = "") -> Iterator[tuple[str, Flow]]:
    for page in store.record_pages(WORKFLOW, WORKFLOW + after_id, PAGE):
        for key, text in page.items():
            if flow := parse(key, text, Flow):
                yield key.removeprefix(WORKFLOW), flow
