"""Everything that Duly asks of a cluster. The printed policy allows these calls, and no others."""

from collections.abc import Iterator, Sequence

from duly.autoscale.platforms.ecs import objects
from duly.autoscale.platforms.ecs.api import DEPLOY, Api, safe
from duly.autoscale.platforms.ecs.objects import Service, Task, task_id
from duly.autoscale.platforms.protocol import Busy, PlatformError

PROTECTED_MINUTES = 5  # How long a deployment is held up, at most, if the autoscaler dies.
_GONE = "MISSING", "TASK_STOPPING_OR_STOPPED"


class Cluster:
    def __init__(self, name: str) -> None:
        self._name = name
        self._api = Api()

    def service(self, name: str) -> Service:
        reply = self._api.call(
            "DescribeServices", objects.Services, cluster=self._name, services=[name]
        )
        service = next((it for it in reply.services if it.status == "ACTIVE"), None)
        if not service:
            where = f"The ECS cluster {self._name} in {self._api.region}"
            raise PlatformError(f"{where} has no active service {name}. {DEPLOY}")
        if service.scheduling_strategy == "DAEMON":
            raise PlatformError(
                f"The ECS service {name} is a daemon, so it has no count to set. "
                "Create it again with the REPLICA strategy."
            )
        return service

    def set_count(self, service: str, count: int) -> None:
        self._api.call(
            "UpdateService", object, cluster=self._name, service=service, desiredCount=count
        )

    def task_ids(self, service: str, desired_status: str) -> list[str]:
        """A booting task's desired status is RUNNING too."""
        request = {"cluster": self._name, "serviceName": service, "desiredStatus": desired_status}
        arns: list[str] = []
        while True:
            page = self._api.call("ListTasks", objects.TaskPage, **request)
            arns += page.task_arns
            if not page.next_token:
                return [*dict.fromkeys(map(task_id, arns))]
            request["nextToken"] = page.next_token

    def tasks(self, ids: Sequence[str]) -> list[Task]:
        """Without those that ECS has forgotten, or can't describe yet."""
        replies = (
            self._api.call("DescribeTasks", objects.Tasks, cluster=self._name, tasks=batch)
            for batch in _batches(ids, 100)
        )
        return [task for reply in replies for task in reply.tasks]

    def protected(self, ids: Sequence[str]) -> set[str]:
        replies = (
            self._api.call("GetTaskProtection", objects.Protections, cluster=self._name, tasks=it)
            for it in _batches(ids, 10)
        )
        found = (it for reply in replies for it in reply.protected_tasks)
        return {task_id(it.task_arn) for it in found if it.protection_enabled}

    def protect(self, ids: Sequence[str]) -> None:
        self._set_protection(ids, True, expiresInMinutes=PROTECTED_MINUTES)

    def unprotect(self, ids: Sequence[str]) -> None:
        self._set_protection(ids, False)

    def _set_protection(self, ids: Sequence[str], enabled: bool, **more: int) -> None:
        request = {"cluster": self._name, "protectionEnabled": enabled, **more}
        for batch in _batches(ids, 10):
            reply = self._api.call(
                "UpdateTaskProtection", objects.Protections, tasks=batch, **request
            )
            # The call succeeds even if it changed no task.
            changed = [it for it in reply.protected_tasks if it.protection_enabled == enabled]
            failures = {task_id(it.arn): it for it in reply.failures}
            for task in sorted(set(batch) - {task_id(it.task_arn) for it in changed}):
                failure = failures.get(task, objects.Failure(reason="no reason was given"))
                if failure.reason not in _GONE:
                    raise _unchanged(task, failure)


def _unchanged(task: str, failure: objects.Failure) -> PlatformError:
    why = safe(f"{failure.reason} {failure.detail}")
    message = f"ECS did not change the protection of the task {task} ({why}), so none is removed."
    if failure.reason == "DEPLOYMENT_BLOCKED":
        return Busy(f"{message} Wait for the deployment, or for other tasks' protection to end.")
    return PlatformError(f"{message} Check the service's events.")


def _batches(ids: Sequence[str], size: int) -> Iterator[list[str]]:
    return (list(ids[start : start + size]) for start in range(0, len(ids), size))
