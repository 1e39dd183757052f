"""The parts of the API's objects that scaling depends on."""

from datetime import UTC, datetime, timedelta
from typing import Generic, TypeVar

from msgspec import Struct, field

T = TypeVar("T")
COST = "controller.kubernetes.io/pod-deletion-cost"
_USUAL_WAITS = ("", "ContainerCreating", "PodInitializing")
_CRASH_LOOP = "CrashLoopBackOff"
_LONGEST_NODE_BOOT = timedelta(minutes=10)


class _Part(Struct, rename="camel"):
    pass


class Listed(_Part, Generic[T]):
    items: list[T]


class Reference(_Part):
    kind: str
    name: str


class ObjectMeta(_Part):
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Reference] = []
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None


class Condition(_Part):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class ContainerState(_Part):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: str | None = None


class ContainerStatus(_Part):
    name: str = ""
    state: dict[str, ContainerState | None] = {}  # Under "waiting", "running" or "terminated".
    last_state: dict[str, ContainerState | None] = {}

    def crash(self, unready_since: str) -> str:
        """How it last ended, unless its pod has been ready since."""
        running, waiting = self.state.get("running"), self.state.get("waiting")
        if running and (running.started_at or "") < unready_since:
            return ""
        if ended := self.state.get("terminated") or self.last_state.get("terminated"):
            # Its message stays out: that may be the end of a log, with a secret in it.
            return f"{self.name} exited with {ended.exit_code} ({ended.reason or 'no reason'})"
        is_looping = waiting and waiting.reason == _CRASH_LOOP
        return f"{self.name} is in {_CRASH_LOOP}" if is_looping else ""

    @property
    def has_succeeded(self) -> bool:
        return bool((ended := self.state.get("terminated")) and not ended.exit_code)


class Status(_Part):
    phase: str = "Pending"
    selector: str = ""
    conditions: list[Condition] = []
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []

    def condition(self, kind: str, status: str) -> Condition | None:
        return next((c for c in self.conditions if (c.type, c.status) == (kind, status)), None)


class PodSpec(_Part):
    node_name: str = ""
    termination_grace_period_seconds: int = 30


class Pod(_Part):
    metadata: ObjectMeta
    spec: PodSpec
    status: Status = field(default_factory=Status)

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def revision(self) -> str:
        return self.metadata.labels.get("pod-template-hash", "")

    @property
    def is_ready(self) -> bool:
        return bool(self.status.condition("Ready", "True"))

    @property
    def blocker(self) -> str:
        """Why it is not starting, if that is more than the usual wait."""
        if it := self._unschedulable:
            return it.message
        for container in self._containers:
            wait = container.state.get("waiting")
            if wait and wait.reason not in (*_USUAL_WAITS, _CRASH_LOOP):
                return f"{wait.reason}: {wait.message}"
        return ""

    @property
    def awaits_node(self) -> bool:
        """Whether it has lacked one for no longer than a cluster may take to add one."""
        if not ((it := self._unschedulable) and it.last_transition_time):
            return False
        since = datetime.fromisoformat(it.last_transition_time)
        return datetime.now(UTC) - since < _LONGEST_NODE_BOOT

    @property
    def _unschedulable(self) -> Condition | None:
        it = self.status.condition("PodScheduled", "False")
        return it if it and it.reason == "Unschedulable" else None

    @property
    def crash(self) -> str:
        """What ended one of its containers, until the pod is ready again."""
        if self.is_ready:
            return ""
        unready = self.status.condition("Ready", "False")
        since = (unready and unready.last_transition_time) or ""
        return next(filter(None, (container.crash(since) for container in self._containers)), "")

    @property
    def _containers(self) -> list[ContainerStatus]:
        unfinished = [it for it in self.status.init_container_statuses if not it.has_succeeded]
        return unfinished + self.status.container_statuses

    @property
    def cost(self) -> int:
        return int(self.metadata.annotations.get(COST, 0))

    @property
    def rank(self) -> tuple[bool, int, bool, int]:
        """As a ReplicaSet ranks them for removal, as far as the cost."""
        phase = {"Pending": 0, "Unknown": 1}.get(self.status.phase, 2)
        return bool(self.spec.node_name), phase, self.is_ready, self.cost

    def counts_for(self, deployment: str) -> bool:
        owner = Reference("ReplicaSet", f"{deployment}-{self.revision}")
        is_over = self.metadata.deletion_timestamp or self.status.phase in ("Succeeded", "Failed")
        return owner in self.metadata.owner_references and not is_over


class Template(_Part):
    spec: PodSpec


class DeploymentSpec(_Part):
    template: Template


class Deployment(_Part):
    spec: DeploymentSpec
    status: Status = field(default_factory=Status)


class ScaleSpec(_Part):
    replicas: int = 0  # Left out at zero.


class Scale(_Part):
    spec: ScaleSpec
    status: Status


class HpaSpec(_Part):
    scale_target_ref: Reference


class Hpa(_Part):
    metadata: ObjectMeta
    spec: HpaSpec
