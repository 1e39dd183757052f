"""ECS on loopback: moto, behind a front that adds what moto lacks.

moto keeps clusters, definitions, services and counts. The front adds tasks, their protection and
metadata, the scheduler, the limits on a call, and IAM. Requests and replies must fit botocore's
model of the API.
"""

import json
import os
import random
import re
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

import botocore.session
from botocore.validate import ParamValidator

from tests.support.paas import Paas, Reply

REGION, ZONES = "eu-west-1", "abc"
KEY, SECRET, TOKEN = "testing", "not-a-real-key", "not-a-real-session-token"
MOST_A_CALL = {
    "DescribeServices": 10,
    "DescribeTasks": 100,
    "GetTaskProtection": 100,
    "UpdateTaskProtection": 10,
}


@cache
def model():
    return botocore.session.get_session().get_service_model("ecs")


def check(message, shape):
    report = ParamValidator().validate(message, shape)
    assert not report.has_errors(), report.generate_report()


def refusal(code, message="As the test asked.", status=400):
    return Reply(status, {"__type": code, "message": message})


def action_of(call):
    return call.headers.get("X-Amz-Target", "").rpartition(".")[2]


def listed(value):
    return value if isinstance(value, list) else [value]


class Refused(Exception):
    pass


@dataclass
class Task:
    service: str
    definition: str
    zone: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    fields: dict = field(default_factory=dict)  # As DescribeTasks gives them.
    protected_until: float = 0
    worker: object = None

    @property
    def is_live(self):
        return self.fields["desiredStatus"] == "RUNNING"


class FakeEcs(Paas):
    """With a `project`, tasks run their definition's command. Otherwise they run nothing."""

    def __init__(self, cluster="duly", project=None):
        from moto.moto_server.werkzeug_app import create_backend_app

        super().__init__({}, project)
        self._moto = create_backend_app("ecs").test_client()
        self.account, self.cluster = str(random.randrange(10**11, 10**12)), cluster
        self.tasks, self.events, self.rollouts = {}, {}, {}
        self.policy, self.permitted = None, set()  # With no policy, every call is allowed.
        self.is_scheduling = True  # The real scheduler acts a while after each change.
        self.boots = True  # Whether a new task is RUNNING at once.
        self.room = 1000
        self.runs = set()  # The services whose tasks are real processes.
        self.moto("CreateCluster", clusterName=cluster)

    def settings(self):
        """None of this machine's own AWS settings, and no address but the fake's."""
        inherited = [name for name in os.environ if name.startswith(("AWS_", "ECS_"))]
        files = "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"
        return {
            **dict.fromkeys(inherited),
            **dict.fromkeys(files, os.devnull),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.url}/credentials",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": REGION,
            "ECS_AGENT_URI": f"{self.url}/agent",
            "no_proxy": "127.0.0.1",
        }

    def apply(self, monkeypatch, **changes):
        for name, value in (self.settings() | changes).items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, value)

    def arn(self, resource):
        return f"arn:aws:ecs:{REGION}:{self.account}:{resource}"

    def moto(self, action, **request):
        check(request, model().operation_model(action).input_shape)
        headers = {
            "X-Amz-Target": f"AmazonEC2ContainerServiceV20141113.{action}",
            "Content-Type": "application/x-amz-json-1.1",
            "Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/1/{REGION}/ecs/aws4_request",
            "x-moto-account-id": self.account,
        }
        with self.lock:
            reply = self._moto.post("/", data=json.dumps(request), headers=headers)
        body = json.loads(reply.data)
        if reply.status_code != 200:
            raise Refused(body["__type"].rpartition("#")[2], body.get("message", ""))
        return body

    # What a person, or AWS, does.

    def create(self, name, count=0, definition=None, **service):
        arn = self._register(name, definition)
        request = {"serviceName": name, "taskDefinition": arn, "desiredCount": count, **service}
        self.moto("CreateService", cluster=self.cluster, **request)
        self.events[name] = []
        self.schedule()

    def set(self, name, count):
        self.moto("UpdateService", cluster=self.cluster, service=name, desiredCount=count)
        self.schedule()

    def begin_deployment(self, name):
        """Starts new tasks beside the old ones, which stay until `finish_deployment`."""
        arn = self._register(name, None)
        self.moto("UpdateService", cluster=self.cluster, service=name, taskDefinition=arn)
        self.rollouts[name] = {"rolloutState": "IN_PROGRESS"}
        self.schedule()

    def finish_deployment(self, name):
        del self.rollouts[name]
        self.schedule()

    def boot(self, task):
        task.fields |= {"lastStatus": "RUNNING", "startedAt": time.time()}
        if task.service in self.runs:
            found = self.moto("DescribeTaskDefinition", taskDefinition=task.definition)
            _, *command = found["taskDefinition"]["containerDefinitions"][-1]["command"]
            command = ["0" if word == "8766" else word for word in command]  # They share a host.
            own = {"ECS_CONTAINER_METADATA_URI_V4": f"{self.url}/v4/{task.id}"}
            task.worker = self._project.start(*command, **self.settings() | own)

    def stop(self, task, code="ServiceSchedulerInitiated", why="Scaling activity", **container):
        with self.lock:
            task.fields |= dict.fromkeys(["desiredStatus", "lastStatus"], "STOPPED")
            task.fields |= dict.fromkeys(["stoppingAt", "stoppedAt"], time.time())
            task.fields |= {"stopCode": code, "stoppedReason": why}
            task.fields["containers"] = [{"name": "duly", **container}]
            if task.worker:
                task.worker.process.terminate()

    def advance(self, seconds):
        """As if all that has happened had happened that much earlier."""
        with self.lock:
            for task in self.tasks.values():
                task.protected_until -= seconds
                task.fields |= {k: v - seconds for k, v in task.fields.items() if k.endswith("At")}

    def schedule(self, *, force=False):
        with self.lock:
            if (self.is_scheduling or force) and not self._closed.is_set():
                for name in self.events:
                    self._converge(self.service(name))

    # What a test asks.

    def service(self, name):
        return self.moto("DescribeServices", cluster=self.cluster, services=[name])["services"][0]

    def count(self, name):
        return self.service(name)["desiredCount"]

    def live(self, name):
        with self.lock:
            return [it for it in self.tasks.values() if it.service == name and it.is_live]

    def protected(self, name):
        return [task for task in self.live(name) if task.protected_until > time.time()]

    def actions(self):
        return [action for call in self.calls if (action := action_of(call))]

    def is_write(self, call):
        return action_of(call).startswith("Update")

    # The scheduler.

    def _register(self, name, definition):
        container = {"name": "duly", "image": "shop", "memory": 512}
        definition = definition or {"family": name, "containerDefinitions": [container]}
        reply = self.moto("RegisterTaskDefinition", **definition)
        return reply["taskDefinition"]["taskDefinitionArn"]

    def _converge(self, service):
        name, count, definition = map(
            service.get, ("serviceName", "desiredCount", "taskDefinition")
        )
        current = [task for task in self.live(name) if task.definition == definition]
        old = [task for task in self.live(name) if task.definition != definition]
        self._shrink(current, count)
        self._shrink(old, count if name in self.rollouts else 0)
        for _ in range(min(count - len(current), self.room - len(self.live(name)))):
            zones = Counter(task.zone for task in self.live(name))
            task = Task(name, definition, min(ZONES, key=zones.__getitem__))
            task.fields = {
                "taskArn": self.arn(f"task/{self.cluster}/{task.id}"),
                "taskDefinitionArn": definition,
                "desiredStatus": "RUNNING",
                "lastStatus": "PROVISIONING",
                "healthStatus": "UNKNOWN",
                "launchType": "FARGATE",
                "createdAt": time.time(),
            }
            self.tasks[task.id] = task
            if self.boots:
                self.boot(task)

    def _shrink(self, tasks, count):
        """From the fullest zone, and there the oldest, which is the likeliest to be busy."""
        while len(tasks) > count:
            zones = Counter(task.zone for task in tasks)
            if not (free := [task for task in tasks if task.protected_until <= time.time()]):
                return
            tasks.remove(chosen := max(free, key=lambda task: zones[task.zone]))
            self.stop(chosen)

    # The API.

    def answer(self, call):
        if call.path == "/credentials":
            keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": TOKEN}
            return Reply(200, keys | {"Expiration": "2999-01-01T00:00:00Z"})
        if (path := re.fullmatch(r"/v4/(\w+)/task", call.path)) and path[1] in self.tasks:
            arn = self.tasks[path[1]].fields["taskArn"]
            return Reply(200, {"Cluster": self.arn(f"cluster/{self.cluster}"), "TaskARN": arn})
        if not (action := action_of(call)):
            return Reply(404, b"404 page not found")
        assert re.search(f"Credential={KEY}/\\d+/{REGION}/ecs/", call.headers["Authorization"])
        request, operation = json.loads(call.data), model().operation_model(action)
        check(request, operation.input_shape)
        try:
            self._authorize(action, request)
            self.moto("ListServices", cluster=request["cluster"])  # The cluster must exist.
            items = request.get("tasks", request.get("services"))
            if items is not None and not 1 <= len(items) <= MOST_A_CALL[action]:
                raise Refused("InvalidParameterException", "Too many, or none.")
            reply = getattr(self, f"_{botocore.xform_name(action)}")(**request)
        except Refused as error:
            return refusal(*error.args)
        if "Task" in action:
            check(reply, operation.output_shape)
        self.schedule()
        return Reply(200, reply)

    def _authorize(self, action, request):
        cluster = request["cluster"]
        services = listed(request.get("services", request.get("service", [])))
        resources = [self.arn(f"service/{cluster}/{name}") for name in services]
        resources += [self.arn(f"task/{cluster}/{task}") for task in request.get("tasks", ())]
        context = {"ecs:cluster": self.arn(f"cluster/{cluster}")}
        for resource in resources or ["*"]:
            if self.policy and not allows(self.policy, f"ecs:{action}", resource, context):
                words = f"User: duly is not authorized to perform: ecs:{action} on {resource}"
                raise Refused("AccessDeniedException", words)
        self.permitted.add(f"ecs:{action}")

    def _describe_services(self, **request):
        reply = self.moto("DescribeServices", **request)
        for service in reply["services"]:
            name, (first, *_) = service["serviceName"], service["deployments"]
            service["events"] = [{"message": it} for it in reversed(self.events[name])]
            if rollout := self.rollouts.get(name):
                service["deployments"] = [first | rollout, first | {"status": "ACTIVE"}]
        return reply

    def _update_service(self, cluster, service, desiredCount):
        self.changes.append((service, desiredCount))
        request = {"cluster": cluster, "service": service, "desiredCount": desiredCount}
        return self.moto("UpdateService", **request)

    def _list_tasks(self, cluster, serviceName, desiredStatus="RUNNING", nextToken="0"):
        if serviceName not in self.events:
            raise Refused("ServiceNotFoundException", "Service not found.")
        tasks = [it.fields for _, it in sorted(self.tasks.items()) if it.service == serviceName]
        arns = [it["taskArn"] for it in tasks if it["desiredStatus"] == desiredStatus]
        end = int(nextToken) + 100
        more = {"nextToken": str(end)} if end < len(arns) else {}
        return {"taskArns": arns[end - 100 : end], **more}

    def _describe_tasks(self, cluster, tasks):
        missing = [self._failure(it, "MISSING") for it in tasks if it not in self.tasks]
        found = [self.tasks[it].fields for it in tasks if it in self.tasks]
        return {"tasks": found, "failures": missing}

    def _get_task_protection(self, cluster, tasks):
        missing = [self._failure(it, "MISSING") for it in tasks if it not in self.tasks]
        found = [
            {"taskArn": it.fields["taskArn"], "protectionEnabled": it.protected_until > time.time()}
            for it in map(self.tasks.get, tasks)
            if it
        ]
        return {"protectedTasks": found, "failures": missing}

    def _update_task_protection(self, cluster, tasks, protectionEnabled, expiresInMinutes=120):
        if not 1 <= expiresInMinutes <= 2880:
            raise Refused("InvalidParameterException", "expiresInMinutes is out of range.")
        changed, failures = [], []
        for name in tasks:
            if reason := self._why_unchanged(self.tasks.get(name), protectionEnabled):
                failures.append(self._failure(name, reason))
                continue
            task = self.tasks[name]
            task.protected_until = time.time() + 60 * expiresInMinutes if protectionEnabled else 0
            changed.append(
                {"taskArn": task.fields["taskArn"], "protectionEnabled": protectionEnabled}
            )
        return {"protectedTasks": changed, "failures": failures}

    def _why_unchanged(self, task, enabled):
        if not task:
            return "MISSING"
        if not task.is_live:
            return "TASK_STOPPING_OR_STOPPED"
        if task.fields["lastStatus"] != "RUNNING":  # AWS doesn't say, so this assumes the worst.
            return "TASK_NOT_VALID"
        others = [it for it in self.protected(task.service) if it is not task]
        return "DEPLOYMENT_BLOCKED" if enabled and len(others) >= self.count(task.service) else ""

    def _failure(self, task, reason):
        return {"arn": self.arn(f"task/{self.cluster}/{task}"), "reason": reason}


def allows(policy, action, resource, context):
    """As IAM decides, for the few forms that Duly prints."""

    def matches(statement):
        condition = statement.get("Condition", {"ArnLike": {}})
        assert (statement["Effect"], list(condition)) == ("Allow", ["ArnLike"])
        return (
            any(fnmatchcase(action, it) for it in listed(statement["Action"]))
            and any(fnmatchcase(resource, it) for it in listed(statement["Resource"]))
            and all(fnmatchcase(context[key], it) for key, it in condition["ArnLike"].items())
        )

    return any(map(matches, policy["Statement"]))


def deploy(fake, template):
    """Does what CloudFormation would with the services, and with the autoscaler's policy."""
    resources = template["Resources"]
    values = {"AWS::Partition": "aws", "AWS::Region": REGION, "AWS::AccountId": fake.account}

    def resolved(it, rename=str):
        match it:
            case {"Fn::Sub": text}:
                return re.sub(r"\$\{(.+?)\}", lambda name: values.get(name[1], name[1]), text)
            case {"Ref": name} | {"Fn::GetAtt": [name, _]}:
                return values.get(name, name)
            case dict():
                return {rename(key): resolved(value, rename) for key, value in it.items()}
            case list():
                return [resolved(each, rename) for each in it]
        return it

    [inline] = resources["AutoscalerRole"]["Properties"]["Policies"]
    fake.policy = resolved(inline["PolicyDocument"])
    for resource in resources.values():
        if resource["Type"] == "AWS::ECS::Service":
            service = resource["Properties"]
            task = resources[service["TaskDefinition"]["Ref"]]["Properties"]
            definition = resolved(task, lambda key: key[0].lower() + key[1:])
            fake.create(service["ServiceName"], service.get("DesiredCount", 1), definition)
