"""The IAM policies of an app on ECS. Each allows only what its holder calls."""

import re
from collections.abc import Callable, Iterable
from typing import Any

Document = dict[str, Any]
_ECR_IMAGE = re.compile(r"(\d{12})\.dkr[.-]ecr(?:-fips)?\.([a-z0-9-]+)\.[a-z.]+/([^:@]+)")


def own_arn(service: str, resource: str) -> Document:
    """In the stack's own account and region."""
    here = "${AWS::Region}:${AWS::AccountId}"
    return {"Fn::Sub": f"arn:${{AWS::Partition}}:{service}:{here}:{resource}"}


def any_arn(service: str, resource: str) -> str:
    """For a policy outside a stack. ECS takes no calls from another account in any case."""
    return f"arn:*:{service}:*:*:{resource}"


def scaling(cluster: str, services: Iterable[str], arn: Callable[[str, str], object]) -> Document:
    pools = [arn("ecs", f"service/{cluster}/{name}") for name in services]
    # ListTasks is about no one resource, so only a condition can narrow it.
    in_cluster = {"ArnLike": {"ecs:cluster": arn("ecs", f"cluster/{cluster}")}}
    return _policy(
        _allow(["ecs:DescribeServices", "ecs:UpdateService"], pools),
        _allow(["ecs:ListTasks"], "*") | {"Condition": in_cluster},
        _allow(
            ["ecs:DescribeTasks", "ecs:GetTaskProtection", "ecs:UpdateTaskProtection"],
            arn("ecs", f"task/{cluster}/*"),
        ),
    )


def starting(image: str | None, secret: Document, logs: Document) -> Document:
    """What ECS itself needs, to start a task. With no `image`, it may pull any of the account's."""
    statements = [
        _allow(["secretsmanager:GetSecretValue"], secret),
        _allow(["logs:CreateLogStream", "logs:PutLogEvents"], logs),
    ]
    if repository := _repository(image):
        pull = [
            "ecr:BatchCheckLayerAvailability",
            "ecr:BatchGetImage",
            "ecr:GetDownloadUrlForLayer",
        ]
        statements += [_allow(["ecr:GetAuthorizationToken"], "*"), _allow(pull, repository)]
    return _policy(*statements)


def trusting_tasks() -> Document:
    statement = {
        "Effect": "Allow",
        "Principal": {"Service": "ecs-tasks.amazonaws.com"},
        "Action": "sts:AssumeRole",
        "Condition": {"StringEquals": {"aws:SourceAccount": {"Ref": "AWS::AccountId"}}},
    }
    return _policy(statement)


def _repository(image: str | None) -> Document | None:
    if image is None:
        return own_arn("ecr", "repository/*")
    if not (match := _ECR_IMAGE.match(image)):
        return None
    account, region, name = match.groups()
    return {"Fn::Sub": f"arn:${{AWS::Partition}}:ecr:{region}:{account}:repository/{name}"}


def _policy(*statements: Document) -> Document:
    return {"Version": "2012-10-17", "Statement": list(statements)}


def _allow(actions: list[str], resource: object) -> Document:
    return {"Effect": "Allow", "Action": actions, "Resource": resource}
