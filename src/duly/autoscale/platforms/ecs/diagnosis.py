"""Why a service has fewer working tasks than it was asked for, in ECS's own words."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from duly.autoscale.platforms.ecs.api import safe
from duly.autoscale.platforms.ecs.cluster import Cluster
from duly.autoscale.platforms.ecs.objects import Service, Task

_PROVEN_AFTER = timedelta(minutes=1)  # A task that fails as it boots is RUNNING for a while first.
_FORGOTTEN_AFTER = timedelta(minutes=30)  # Longer than ECS waits between tries.
_CANNOT_START = re.compile(
    "unable to (place|consistently start|stop or start)|failed to launch|throttled"
)


class Diagnosis:
    """Of one service."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[str, Task] = {}  # ECS lists stopped tasks for an hour, unchanged.
        self._bygone: set[str] = set()  # Stopped before the pool was last seen to be whole.

    def of(self, service: Service, tasks: Sequence[Task]) -> tuple[str, str]:
        """Every cause, and the latest failure of a task alone. Either may be empty."""
        current = [task for task in tasks if _is_current(task, service)]
        if sum(map(_has_worked, current)) >= service.desired_count:
            if service.desired_count:
                self._bygone = set(self._known)
            return "", ""
        failure = _last_failure([*current, *self._stopped(service)])
        refusal = _refusal(service) if len(current) < service.desired_count else ""
        return _sentences(_failed_deployment(service), refusal, failure), _sentences(failure)

    def _stopped(self, service: Service) -> list[Task]:
        ids = self._cluster.task_ids(service.service_name, "STOPPED")
        tasks = [self._known[it] for it in ids if it in self._known]
        tasks += self._cluster.tasks([it for it in ids if it not in self._known])
        self._known = {task.id: task for task in tasks if task.last_status == "STOPPED"}
        return [it for it in tasks if _is_current(it, service) and it.id not in self._bygone]


def _sentences(*causes: str) -> str:
    return " ".join(f"ECS: {safe(cause)}." for cause in causes if cause)


def _has_worked(task: Task) -> bool:
    lasted = task.ended_at - task.started_at if task.started_at else timedelta()
    return lasted > _PROVEN_AFTER and not task.has_failed


def _last_failure(tasks: Sequence[Task]) -> str:
    # A task that was created after a failure, and worked, shows that its cause has passed.
    proofs = [task.created_at for task in tasks if _has_worked(task)]
    since = max([datetime.now(UTC) - _FORGOTTEN_AFTER, *proofs])
    failed = [task for task in tasks if task.has_failed and task.ended_at > since]
    return _words(max(failed, key=lambda task: task.ended_at)) if failed else ""


def _is_current(task: Task, service: Service) -> bool:
    # A service that something else deploys names no definition.
    return service.task_definition in ("", task.task_definition_arn)


def _failed_deployment(service: Service) -> str:
    for it in service.deployments:
        if (it.status, it.rollout_state) == ("PRIMARY", "FAILED"):
            return (
                f"{it.rollout_state_reason.rstrip('.')}. It starts no task until you deploy again"
            )
    return ""


def _refusal(service: Service) -> str:
    for event in service.events:
        if "has reached a steady state" in event.message:
            break
        if _CANNOT_START.search(event.message):
            return event.message
    return ""


def _words(task: Task) -> str:
    reasons = [task.stopped_reason.rstrip(".")]
    for it in task.containers:
        if it.exit_code:
            reasons.append(f"{it.name} exited with {it.exit_code}")
        if it.reason not in task.stopped_reason:
            reasons.append(it.reason.rstrip("."))
    if task.started_at:
        return f"the task {task.id} stopped, so read its log: {'; '.join(reasons)}"
    return f"the task {task.id} failed to start: {'; '.join(reasons)}"
