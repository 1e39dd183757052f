"""How a worker learns its task's id, which ECS puts in no variable. It needs no permission."""

import os
import time
import urllib.request
from http.client import HTTPException

import msgspec

from duly.autoscale.platforms.ecs.objects import task_id
from duly.model.errors import Error, InvalidArguments
from duly.runtime import timing

_ADDRESS = "ECS_CONTAINER_METADATA_URI_V4"
_TRIES = 5  # It may not answer in a task's first moments.


class _Task(msgspec.Struct):
    arn: str = msgspec.field(name="TaskARN")


def own_task_id() -> str:
    address = os.environ.get(_ADDRESS, "")
    if not address.startswith("http://"):
        raise InvalidArguments(
            f"--name-from-ecs works only in an ECS task, where {_ADDRESS} is set. Give --name."
        )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for attempt in range(_TRIES):
        time.sleep(timing.HEARTBEAT if attempt else 0)
        try:
            with direct.open(f"{address}/task", timeout=timing.PLATFORM_TIMEOUT / _TRIES) as reply:
                return task_id(msgspec.json.decode(reply.read(), type=_Task).arn)
        except (OSError, HTTPException, ValueError) as error:
            failure = error
    raise Error(f"ECS did not say which task this is ({failure}). Check {_ADDRESS}.")
