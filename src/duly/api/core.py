"""What an app has declared, and its store: the side of an `App` that the rest of Duly sees."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

from duly.api.extensions import Middleware
from duly.model.definition import Definition
from duly.model.errors import InvalidJob, suggestion
from duly.model.queues import Catalog
from duly.stores import open_store
from duly.stores.protocol import Store


class Core:
    def __init__(self, url: str, namespace: str, max_connections: int | None) -> None:
        self.url = url
        self.namespace = namespace
        self.max_connections = max_connections
        self.catalog = Catalog()
        self.definitions: dict[str, Definition] = {}  # By name and by alias.
        self.hooks: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        self.middleware: list[Middleware] = []
        self.foreign = ""  # The other job system whose queues these are, if any.
        self.last_outage: tuple[float, str] = (-1, "")

    @cached_property
    def store(self) -> Store:
        return open_store(self.url, self.namespace)

    def definition(self, name: str) -> Definition:
        if name not in self.definitions:
            raise InvalidJob(f"There is no job {name!r}. {suggestion(name, self.definitions)}")
        return self.definitions[name]
