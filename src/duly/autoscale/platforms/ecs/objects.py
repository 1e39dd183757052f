"""The parts of the API's replies that scaling depends on."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Struct

_LONG_AGO = datetime.fromtimestamp(0, UTC)


class _Part(Struct, rename="camel"):
    pass


def task_id(arn: str) -> str:
    return arn.rpartition("/")[2]


class Container(_Part):
    name: str = ""
    exit_code: int | None = None
    reason: str = ""


class Task(_Part):
    task_arn: str
    last_status: str
    desired_status: str
    task_definition_arn: str = ""
    health_status: str = ""
    launch_type: str = ""
    created_at: datetime = _LONG_AGO
    started_at: datetime | None = None
    stopping_at: datetime | None = None
    stopped_at: datetime | None = None
    stop_code: str = ""
    stopped_reason: str = ""
    containers: list[Container] = []

    @property
    def id(self) -> str:
        return task_id(self.task_arn)

    @property
    def is_running(self) -> bool:
        return self.last_status == "RUNNING"

    @property
    def ended_at(self) -> datetime:
        """Now, if it has not."""
        return self.stopping_at or self.stopped_at or datetime.now(UTC)

    @property
    def has_failed(self) -> bool:
        """Not if a scale-in, a deployment, a person or AWS stopped it."""
        is_fault = self.stop_code in ("TaskFailedToStart", "EssentialContainerExited")
        return is_fault or "health check" in self.stopped_reason


class Deployment(_Part):
    status: str = ""
    rollout_state: str = ""
    rollout_state_reason: str = ""


class Event(_Part):
    message: str = ""


class Service(_Part):
    service_name: str
    status: str
    desired_count: Annotated[int, Meta(ge=0, le=100_000)]
    scheduling_strategy: str = "REPLICA"
    task_definition: str = ""
    deployments: list[Deployment] = []
    events: list[Event] = []  # Newest first.

    @property
    def is_deploying(self) -> bool:
        return len(self.deployments) > 1


class Failure(_Part):
    arn: str = ""
    reason: str = ""
    detail: str = ""


class Services(_Part):
    services: list[Service]


class Tasks(_Part):
    tasks: list[Task]


class TaskPage(_Part):
    task_arns: list[str]
    next_token: str | None = None


class Protection(_Part):
    task_arn: str
    protection_enabled: bool = False


class Protections(_Part):
    protected_tasks: list[Protection] = []
    failures: list[Failure] = []
