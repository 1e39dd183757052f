"""Calls to ECS. None is retried here: the reconciler reads the count first."""

import os
import re
import threading
import time
from typing import Any, TypeVar

import boto3
import botocore
import msgspec
from botocore import exceptions
from botocore.config import Config

from duly.autoscale.platforms.protocol import PlatformError
from duly.model.errors import InvalidArguments
from duly.model.jobs import storable
from duly.model.secrets import scrub
from duly.runtime import timing

T = TypeVar("T")
_SECRETS = "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN"
_BAD_LOGIN = re.compile("Token|UnrecognizedClient|Signature|RequestExpired")
_CREDENTIALS = (
    "Give the process a role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
)
DEPLOY = "Deploy what `duly deploy ecs` prints, or check --cluster, --prefix and the region."
_ADVICE = {
    "AccessDenied": "Give the autoscaler the policy that `duly deploy ecs --policy` prints.",
    "ClusterNotFound": DEPLOY,
    "ServiceNot": DEPLOY,
    "Throttling": "The limit is shared by the whole account. If this lasts, ask AWS to raise it.",
}


class Api:
    def __init__(self) -> None:
        try:
            # ECS itself sets AWS_REGION, which boto3 doesn't read.
            self.region = boto3.Session().region_name or os.environ.get("AWS_REGION")
        except exceptions.BotoCoreError as error:
            raise InvalidArguments(f"{safe(error)}. Check AWS_PROFILE and ~/.aws.") from None
        if not self.region:
            raise InvalidArguments("To scale on ECS, set AWS_REGION to the cluster's region.")
        self._client: Any = None
        self._backoff_until = 0.0
        self._lock = threading.Lock()

    def call(self, action: str, kind: type[T], **request: object) -> T:
        if time.monotonic() < self._backoff_until:
            raise PlatformError(f"ECS's rate limit was reached. {_ADVICE['Throttling']}")
        try:
            reply = getattr(self._connected(), botocore.xform_name(action))(**request)
            return msgspec.convert(reply, kind)
        except exceptions.ClientError as error:
            raise self._refusal(action, error.response) from None
        except (exceptions.BotoCoreError, OSError) as error:
            raise PlatformError(_diagnosis(action, error)) from None
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            # What boto3 raises for an address, or a reply, that it can't parse.
            raise PlatformError(
                f"{action} on ECS made no sense ({safe(error)}). Check AWS_ENDPOINT_URL."
            ) from None

    def _connected(self) -> Any:
        with self._lock:
            if not self._client:
                session = boto3.Session(region_name=self.region)
                # A client that found no credentials would never look again.
                if session.get_credentials() is None:
                    raise exceptions.NoCredentialsError
                config = Config(
                    connect_timeout=timing.PLATFORM_TIMEOUT,
                    read_timeout=timing.PLATFORM_TIMEOUT,
                    retries={"total_max_attempts": 1},
                    max_pool_connections=32,
                )
                self._client = session.client("ecs", config=config)
            return self._client

    def _refusal(self, action: str, reply: dict[str, Any]) -> PlatformError:
        error = reply.get("Error", {})
        code, words = str(error.get("Code") or ""), error.get("Message") or "no reason was given"
        if _BAD_LOGIN.search(code):  # Its words may quote the request, and the token in it.
            advice = "Check the AWS credentials, and this machine's clock."
            return PlatformError(f"ECS refused {action} ({safe(code)}). {advice}")
        if code.startswith("Throttling"):  # The limit is the account's, so every pool waits.
            self._backoff_until = time.monotonic() + timing.PLATFORM_POLL
        advice = next((it for start, it in _ADVICE.items() if code.startswith(start)), "")
        return PlatformError(f"ECS refused {action} ({safe(f'{code}: {words}')}). {advice}".strip())


def safe(text: object) -> str:
    secrets = [value for name in _SECRETS if (value := os.environ.get(name, "").strip())]
    return storable(" ".join(scrub(str(text), secrets).split()), 400).rstrip(".")


def _diagnosis(action: str, error: Exception) -> str:
    if isinstance(error, exceptions.NoCredentialsError):
        return f"ECS needs AWS credentials, and none were found. {_CREDENTIALS}"
    if "Invalid header" in str(error):  # It quotes the header.
        return "The AWS credentials have a character that none can have. Set them again."
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        advice = "Check the region, and that this network has a route to ECS."
        return f"ECS did not answer {action} ({safe(error)}). {advice}"
    return f"ECS was not called ({safe(error)}). Check the AWS settings and credentials."
