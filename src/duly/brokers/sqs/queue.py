"""One queue in SQS, and calls on it that are retried until their deadline."""

import os
import threading
import time
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import boto3
import botocore.exceptions
import botocore.loaders
import botocore.session
import msgspec
from botocore.config import Config

from duly.brokers.sqs.errors import SqsError, diagnose, refusal, timed_out
from duly.brokers.sqs.url import SqsUrl
from duly.runtime.forks import PerProcess
from duly.runtime.greenlets import require_shared_sockets
from duly.runtime.sending import about_to_send
from duly.runtime.threads import run_in_thread
from duly.stores.backoff import Backoff
from duly.stores.deadlines import deadline_in, time_until

BATCH = 10
_TIMEOUT = 4.8
_BACKOFF = Backoff((0.05, 0.15, 0.4, 0.9), reserve=0.6, jitter=0.5, max_attempts=5)
_NOT_SQS = "gave an answer that SQS would not. Check the endpoint."
_MAX_IDLE = 60  # Gateways drop idle connections silently, and a call on one of those hangs.
_CONFIG = Config(
    connect_timeout=2,
    read_timeout=6,
    retries={"total_max_attempts": 1},  # Its retries would hide whether a message may be stored.
    max_pool_connections=64,
    parameter_validation=False,
)
# Whether this call's request went out. The call's thread and a caller that has timed out race to
# set "sent", and the first wins, so a request that was reported as unsent is never sent later.
_outcome: ContextVar[dict[str, bool]] = ContextVar("duly.sqs.outcome")

Entry = dict[str, Any]


def new_deadline() -> float:
    """For one operation, which may take several calls."""
    return deadline_in(_TIMEOUT)


def _before_send(**_: object) -> None:
    if not _outcome.get().setdefault("sent", True):
        raise TimeoutError("Its caller has been told that nothing was sent.")


@cache
def _loader() -> Any:
    """Shared, because AWS's list of endpoints takes megabytes in each session that reads it."""
    return botocore.loaders.create_loader()


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.client: Any = None
        self.last_used = time.monotonic()


class SqsClient:
    """Makes single calls. The driver's own limits don't cover looking up a name or finding
    credentials, so each call runs on a thread that its caller can stop waiting for.
    """

    def __init__(self, url: SqsUrl) -> None:
        self._url = url
        self._state = PerProcess(_State)

    def call(
        self, url: SqsUrl, action: str, request: dict[str, Any], deadline: float
    ) -> dict[str, Any]:
        outcome: dict[str, bool] = {}

        def run() -> dict[str, Any]:
            _outcome.set(outcome)
            return dict(getattr(self._client(), botocore.xform_name(action))(**request))

        require_shared_sockets()
        future = run_in_thread("duly-sqs", run)
        try:
            cause = future.exception(time_until(deadline))
        except TimeoutError:
            self.close()  # The other connections have probably hung too.
            error = timed_out(url, sent=outcome.setdefault("sent", False))
        else:
            if not cause:
                return future.result()
            error = diagnose(url, action, cause, sent=outcome.setdefault("sent", False))
        error.uncertain &= action.endswith("Batch")  # No other call stores or settles a message.
        raise error

    def close(self) -> None:
        if client := self._state().client:
            client.close()

    def _client(self) -> Any:
        state = self._state()
        with state.lock:
            if not state.client:
                state.client = self._connect()
            elif time.monotonic() - state.last_used > _MAX_IDLE:
                state.client.close()
            state.last_used = time.monotonic()
            return state.client

    def _connect(self) -> Any:
        core = botocore.session.get_session()
        core.register_component("data_loader", _loader())
        session = boto3.Session(botocore_session=core)
        # ECS and EKS set AWS_REGION, which the driver doesn't read.
        region = self._url.region or session.region_name or os.environ.get("AWS_REGION") or None
        client = session.client(
            "sqs", region_name=region, endpoint_url=self._url.endpoint or None, config=_CONFIG
        )
        # A client that found no credentials would never look again, and a role's can arrive late.
        if session.get_credentials() is None:
            raise botocore.exceptions.NoCredentialsError
        client.meta.events.register("before-send.sqs", _before_send)
        return client


class SqsQueue:
    def __init__(self, client: SqsClient, url: SqsUrl) -> None:
        self.url = url
        self._client = client
        self._aws_url = ""

    def look_up(self, deadline: float) -> str:
        """Returns the URL that AWS knows it by. Raises if there is no such queue."""
        request = {"QueueName": self.url.name}
        if self.url.account:
            request["QueueOwnerAWSAccountId"] = self.url.account
        self._aws_url = str(self._fetch("QueueUrl", "GetQueueUrl", request, deadline))
        return self._aws_url

    def create(self, attributes: dict[str, str], deadline: float) -> None:
        request = {"QueueName": self.url.name, "Attributes": attributes}
        self._aws_url = self._fetch("QueueUrl", "CreateQueue", request, deadline)

    def attributes(self, deadline: float) -> dict[str, str]:
        request = self._request(deadline, AttributeNames=["All"])
        return dict(self._fetch("Attributes", "GetQueueAttributes", request, deadline))

    def redrive(self, attributes: dict[str, str]) -> "tuple[SqsQueue, int] | None":
        """Its dead-letter queue, and after how many receives SQS moves a message there."""
        policy = msgspec.json.decode(attributes.get("RedrivePolicy") or "{}")
        if "deadLetterTargetArn" not in policy:
            return None
        *_, account, name = policy["deadLetterTargetArn"].split(":")
        url = msgspec.structs.replace(self.url, name=name, account=account)
        return SqsQueue(self._client, url), int(policy.get("maxReceiveCount", 10))

    def poll(self, options: Entry, wait: int, deadline: float) -> list[Entry]:
        request = self._request(deadline, **options)

        def attempt() -> Entry:
            # The poll must end before the deadline, or SQS would give messages to nobody.
            request["WaitTimeSeconds"] = min(wait, int(time_until(deadline - _BACKOFF.reserve)))
            return self._client.call(self.url, "ReceiveMessage", request, deadline)

        return list(_BACKOFF.retry(attempt, deadline).get("Messages", ()))

    def batch(
        self, action: str, entries: Sequence[Entry], deadline: float, harmless: Sequence[str] = ()
    ) -> None:
        """Returns once each entry has succeeded, or failed with one of the harmless codes."""
        request = self._request(deadline)
        left = {str(n): entry | {"Id": str(n)} for n, entry in enumerate(entries)}

        def attempt() -> None:
            about_to_send()
            request["Entries"] = list(left.values())
            answer = self._client.call(self.url, action, request, deadline)
            for entry in answer.get("Successful", ()):
                left.pop(entry["Id"], None)
            errors = []
            for entry in answer.get("Failed", ()):
                reason, by_server = entry.get("Message", ""), not entry["SenderFault"]
                error = refusal(self.url, action, entry["Code"], reason, by_server=by_server)
                if error.code in harmless:
                    left.pop(entry["Id"], None)
                else:
                    errors.append(error)
            if left:
                error = min(
                    errors, key=lambda it: it.transient, default=SqsError(self.url, _NOT_SQS)
                )
                # Some entries were stored, or the answer doesn't say what became of them.
                error.uncertain = bool(answer.get("Successful")) or len(errors) < len(left)
                raise error

        _BACKOFF.retry(attempt, deadline)

    def _request(self, deadline: float, **fields: object) -> Entry:
        return {"QueueUrl": self._aws_url or self.look_up(deadline), **fields}

    def _fetch(self, field: str, action: str, request: Entry, deadline: float) -> Any:
        attempt = partial(self._client.call, self.url, action, request, deadline)
        answer = _BACKOFF.retry(attempt, deadline)
        if field not in answer:
            raise SqsError(self.url, _NOT_SQS)
        return answer[field]
