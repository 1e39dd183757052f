"""Scaling services, whose tasks are workers that are named by their task's id."""

from collections.abc import Sequence

from duly.autoscale.platforms.ecs.cluster import Cluster
from duly.autoscale.platforms.ecs.diagnosis import Diagnosis
from duly.autoscale.platforms.ecs.fargate import LONGEST_STOP
from duly.autoscale.platforms.ecs.objects import Service, Task
from duly.autoscale.platforms.ecs.scale_in import ScaleIn
from duly.autoscale.platforms.naming import workers_name
from duly.autoscale.platforms.protocol import Busy, Fleet, Platform, PlatformError, placeholders
from duly.runtime import logs


class Ecs(Platform):
    def __init__(self, cluster: str, prefix: str) -> None:
        self._cluster = Cluster(cluster)
        self._prefix = prefix
        self._pools: dict[str, _Pool] = {}

    def look(self, pool: str) -> Fleet:
        if pool not in self._pools:
            self._pools[pool] = _Pool(self._cluster, workers_name(self._prefix, pool))
        return self._pools[pool].look()

    def steer(self, pool: str, leaving: Sequence[str]) -> bool:
        return self._pools[pool].steer(leaving)

    def scale(self, pool: str, count: int) -> None:
        self._pools[pool].scale(count)


class _Pool:
    _service: Service  # As of the last look, like `_kept` and `_surplus`.

    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster = cluster
        self._name = name
        self._kept: list[Task] = []  # In the order in which they would go.
        self._surplus: list[Task] = []  # Beyond the count, in a scale-in or a deployment.
        self._places: dict[str, int] = {}
        self._scale_in: ScaleIn | None = None
        self._diagnosis = Diagnosis(cluster)

    def look(self) -> Fleet:
        service = self._cluster.service(self._name)
        listed = self._cluster.tasks(self._cluster.task_ids(self._name, "RUNNING"))
        tasks = [task for task in listed if task.desired_status == "RUNNING"]
        self._scale_in = self._scale_in or self._inherited_scale_in(service, tasks)
        self._follow_scale_in(service, tasks)
        # Steering has no say in which are surplus, or each task that was chosen to leave would
        # drop out of the count, and another be chosen, until all were quiet.
        tasks.sort(key=self._rank)
        excess = max(0, len(tasks) - service.desired_count)
        self._service, self._surplus = service, tasks[:excess]
        self._kept = kept = self._steered(tasks[excess:])
        missing = placeholders(service.desired_count - len(kept))
        starting = [task.id for task in kept if not task.is_running]
        shortage, failure = self._diagnosis.of(service, tasks)
        return Fleet(
            [*missing, *(task.id for task in kept)],
            booting=set(starting),
            grace=LONGEST_STOP if any(it.launch_type == "FARGATE" for it in kept) else None,
            shortage=shortage,
            stopping=[task.id for task in self._surplus if self._is_leaving(task)],
            # ECS restarts no task, so these stand for the ones that they replace.
            crashed=dict.fromkeys(missing + starting, failure) if failure else {},
        )

    def steer(self, leaving: Sequence[str]) -> bool:
        """Only notes the order. `scale` holds ECS to it."""
        self._places = {name: place for place, name in enumerate(leaving)}
        return self._steered(self._kept) != self._kept

    def scale(self, count: int) -> None:
        if count < self._service.desired_count:
            self._prepare_to_shrink(count)
        self._cluster.set_count(self._name, count)

    def _prepare_to_shrink(self, count: int) -> None:
        # At zero they all go. Only the surplus has not been told to finish its jobs first.
        if any(task.is_running for task in self._surplus) or (count and self._surplus):
            raise Busy(f"{self._name} has more tasks than its count, so ECS must stop some first.")
        if count and self._service.is_deploying:
            raise Busy(f"{self._name} is being deployed, which protecting its tasks would hold up.")
        self._scale_in = ScaleIn(self._cluster, count, self._kept)
        self._scale_in.begin(self._kept)
        # Had somebody added tasks meanwhile, this would remove them unwarned.
        if self._cluster.service(self._name).desired_count != self._service.desired_count:
            raise Busy(f"The count of {self._name} was just changed by something else.")

    def _inherited_scale_in(self, service: Service, tasks: list[Task]) -> ScaleIn | None:
        """One that another autoscaler began. Only the protection shows which tasks it chose."""
        count = service.desired_count
        if len(tasks) <= count or service.is_deploying:
            return None
        protected = self._cluster.protected([task.id for task in tasks if task.is_running])
        if count and not protected:  # Somebody lowered the count by hand.
            return None
        in_order = sorted(tasks, key=lambda task: (task.id in protected, self._rank(task)))
        return ScaleIn(self._cluster, count, in_order)

    def _follow_scale_in(self, service: Service, tasks: list[Task]) -> None:
        if not (scale_in := self._scale_in):
            return
        try:
            if scale_in.is_over(service, tasks):
                self._scale_in = None  # If the next call fails, the protection expires.
                scale_in.end(tasks)
            else:
                scale_in.protect(tasks)
        except PlatformError as error:  # This must not keep the pool from growing.
            logs.warning("task protection was not updated", service=self._name, error=str(error))

    def _is_leaving(self, task: Task) -> bool:
        return self._scale_in is not None and task.id in self._scale_in.leaving

    def _rank(self, task: Task) -> tuple[bool, bool, bool, float]:
        is_healthy = task.health_status != "UNHEALTHY"
        return not self._is_leaving(task), task.is_running, is_healthy, -task.created_at.timestamp()

    def _steered(self, tasks: list[Task]) -> list[Task]:
        return sorted(tasks, key=lambda task: self._places.get(task.id, len(self._places)))
