"""A CloudFormation template: a Fargate service for each pool, and what they need around them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from duly.autoscale.platforms import naming
from duly.autoscale.platforms.deploy import iam, spec
from duly.autoscale.platforms.deploy.spec import PROBE_PORT, WEB_PORT, AppSpec, as_yaml, heading
from duly.autoscale.platforms.ecs import fargate
from duly.model.errors import InvalidArguments
from duly.model.queues import Pool
from duly.runtime import timing

Object = dict[str, Any]
_MIGRATED = {"DependsOn": "AutoscalerService"}
_PARAMETERS = {
    "Subnets": {"Type": "List<AWS::EC2::Subnet::Id>", "Description": "Where the tasks run."},
    "SecurityGroups": {
        "Type": "List<AWS::EC2::SecurityGroup::Id>",
        "Description": "They must let the tasks reach the store, the image and AWS.",
    },
    "Secret": {
        "Type": "String",
        "AllowedPattern": "arn:.+:secret:.+",
        "Description": "The full ARN of a secret in Secrets Manager, with a key for each variable.",
    },
    "PublicIp": {
        "Type": "String",
        "AllowedValues": ["ENABLED", "DISABLED"],
        "Default": "DISABLED",
        "Description": "Tasks in a public subnet need one.",
    },
    "AppPolicies": {
        "Type": "String",
        "Default": "",
        "Description": "The ARNs of policies that the app needs, as for SQS, with commas between.",
    },
}


@dataclass(frozen=True)
class Stack:
    app: AppSpec
    image: str | None  # Otherwise it is a parameter.
    existing_cluster: str | None
    secrets: Sequence[str]

    @property
    def cluster(self) -> str:
        return self.existing_cluster or naming.cluster_name(self.app.prefix)

    def policy(self) -> str:
        policy = iam.scaling(self.cluster, self.app.groups(), iam.any_arn)
        return json.dumps(policy, indent=2) + "\n"

    def text(self) -> str:
        if spec.stop_time(self.app.grace) > fargate.LONGEST_STOP:
            raise InvalidArguments(
                f"Fargate kills a task at most {fargate.LONGEST_STOP} s after TERM. "
                f"Give a --grace of {fargate.LONGEST_STOP - timing.EXIT:g}s or less."
            )
        groups = self.app.groups()
        naming.check_distinct((pool.name for pool in groups.values()), _logical_id)
        resources = self._shared() | self._autoscaler() | self._dashboard()
        for name, pool in groups.items():
            resources |= self._workers(name, pool)
        image = {} if self.image else {"Image": {"Type": "String", "MinLength": 1}}
        template = {
            "AWSTemplateFormatVersion": "2010-09-09",
            "Parameters": image | _PARAMETERS,
            "Conditions": {"HasNoAppPolicies": {"Fn::Equals": [{"Ref": "AppPolicies"}, ""]}},
            "Resources": resources,
        }
        keys = ", ".join(self._variables("DULY_WEB_PASSWORD"))
        notes = (
            f"The secret needs these keys: {keys}.",
            "Leave DesiredCount out of the pools, or each deploy would undo their scaling.",
        )
        return heading("ecs", *notes) + as_yaml(template)

    def _shared(self) -> Object:
        starting = iam.starting(self.image, {"Ref": "Secret"}, _arn_of("Logs"))
        cluster = _resource("ECS::Cluster", ClusterName=self.cluster)
        # If a first deploy fails and is rolled back, the log says why.
        kept = {"DeletionPolicy": "Retain", "UpdateReplacePolicy": "Retain"}
        return ({} if self.existing_cluster else {"Cluster": cluster}) | {
            "Logs": _resource("Logs::LogGroup", RetentionInDays=30) | kept,
            "ExecutionRole": _role(Policies=[{"PolicyName": "start", "PolicyDocument": starting}]),
            "AppRole": _app_role(),
        }

    def _autoscaler(self) -> Object:
        """Its task migrates the store first, and the other services are updated after it."""
        app = self.app
        flags = "--platform", "ecs", "--cluster", self.cluster, "--prefix", app.prefix
        migrate = self._container(app.command("migrate")) | {"Name": "migrate", "Essential": False}
        autoscaler = self._container(app.command("autoscale", *flags, "--probe", PROBE_PORT)) | {
            "DependsOn": [{"ContainerName": "migrate", "Condition": "SUCCESS"}],
            "HealthCheck": _health_check(PROBE_PORT),
        }
        scaling = iam.scaling(self.cluster, app.groups(), iam.own_arn)
        name = app.name("autoscaler")
        return {
            "AutoscalerRole": _app_role(
                Policies=[{"PolicyName": "scale", "PolicyDocument": scaling}]
            ),
            "AutoscalerTask": _task(name, [migrate, autoscaler], "AutoscalerRole"),
            "AutoscalerService": self._service(name, "AutoscalerTask", DesiredCount=1),
        }

    def _dashboard(self) -> Object:
        name = self.app.name("dashboard")
        command = self.app.dashboard("--host", "0.0.0.0", "--port", WEB_PORT)
        container = self._container(command, "DULY_WEB_PASSWORD") | {
            "PortMappings": [{"ContainerPort": WEB_PORT}],
            "HealthCheck": _health_check(WEB_PORT),
        }
        return {
            "DashboardTask": _task(name, [container], "AppRole"),
            "DashboardService": self._service(name, "DashboardTask", DesiredCount=1) | _MIGRATED,
        }

    def _workers(self, name: str, pool: Pool) -> Object:
        grace, key = self.app.grace, _logical_id(pool.name)
        command = [*self.app.worker(pool, grace), "--name-from-ecs", "--probe", str(PROBE_PORT)]
        container = self._container(command) | {
            "StopTimeout": spec.stop_time(grace),
            "HealthCheck": _health_check(PROBE_PORT),
        }
        size = fargate.smallest_size(pool.sizing.cpu or 0, spec.peak_memory(pool) or 0)
        if not size:
            raise InvalidArguments(
                f"The pool {pool.name} needs more than Fargate's largest task, of 16 cores and "
                "120 GB. Lower its cpu, or its max_memory, which a task must hold twice."
            )
        return {
            f"{key}Task": _task(name, [container], "AppRole", size),
            f"{key}Service": self._service(name, f"{key}Task") | _MIGRATED,
        }

    def _service(self, name: str, task: str, **more: Any) -> Object:
        network = {
            "Subnets": {"Ref": "Subnets"},
            "SecurityGroups": {"Ref": "SecurityGroups"},
            "AssignPublicIp": {"Ref": "PublicIp"},
        }
        return _resource(
            "ECS::Service",
            ServiceName=name,
            Cluster=self.existing_cluster or {"Ref": "Cluster"},
            TaskDefinition={"Ref": task},
            LaunchType="FARGATE",
            NetworkConfiguration={"AwsvpcConfiguration": network},
            AvailabilityZoneRebalancing="DISABLED",  # It would stop busy tasks.
            DeploymentConfiguration={
                "DeploymentCircuitBreaker": {"Enable": True, "Rollback": True}
            },
            **more,
        )

    def _container(self, command: list[str], *secrets: str) -> Object:
        logs = {
            "awslogs-group": {"Ref": "Logs"},
            "awslogs-region": {"Ref": "AWS::Region"},
            "awslogs-stream-prefix": command[1],
        }
        return {
            "Name": "duly",
            "Image": self.image or {"Ref": "Image"},
            "Command": command,
            "Secrets": [
                {"Name": name, "ValueFrom": {"Fn::Sub": f"${{Secret}}:{name}::"}}
                for name in self._variables(*secrets)
            ],
            # As process 1, a worker would miss a TERM that came while Python was starting.
            "LinuxParameters": {"InitProcessEnabled": True},
            "LogConfiguration": {"LogDriver": "awslogs", "Options": logs},
        }

    def _variables(self, *more: str) -> list[str]:
        return [*dict.fromkeys(["DULY_URL", *self.secrets, *more])]


def _logical_id(pool: str) -> str:
    return "Pool" + naming.object_name("", pool).title().replace("-", "")


def _resource(kind: str, **properties: Any) -> Object:
    return {"Type": f"AWS::{kind}", "Properties": properties}


def _arn_of(resource: str) -> Object:
    return {"Fn::GetAtt": [resource, "Arn"]}


def _role(**properties: Any) -> Object:
    return _resource("IAM::Role", AssumeRolePolicyDocument=iam.trusting_tasks(), **properties)


def _app_role(**properties: Any) -> Object:
    given = {"Fn::Split": [",", {"Ref": "AppPolicies"}]}
    policies = {"Fn::If": ["HasNoAppPolicies", {"Ref": "AWS::NoValue"}, given]}
    return _role(ManagedPolicyArns=policies, **properties)


def _task(
    name: str, containers: list[Object], role: str, size: tuple[int, int] = (256, 512)
) -> Object:
    return _resource(
        "ECS::TaskDefinition",
        Family=name,
        RequiresCompatibilities=["FARGATE"],
        NetworkMode="awsvpc",
        Cpu=str(size[0]),
        Memory=str(size[1]),
        ExecutionRoleArn=_arn_of("ExecutionRole"),
        TaskRoleArn=_arn_of(role),
        ContainerDefinitions=containers,
    )


def _health_check(port: int) -> Object:
    """In Python, since a slim image has no curl."""
    check = (
        f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {port}); "
        "c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"
    )
    command = ["CMD", "python", "-c", check]
    return {"Command": command, "Interval": 15, "Timeout": 10, "Retries": 4, "StartPeriod": 300}
