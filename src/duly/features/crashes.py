"""Why a pool's workers are not starting, as they or their platform have recorded it.

There is one record for each choice of queues, however many workers crash and however often.
"""

import sys
from collections.abc import Collection

from msgspec import Struct

from duly.model.changes import Drop, Put
from duly.model.jobs import storable
from duly.model.keys import CRASH
from duly.model.queues import Catalog
from duly.model.secrets import scrub, secrets_in_environment
from duly.model.signature import digest
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse

# Tells a worker where to record a crash, in case its app can't be imported: "NAMESPACE URL".
CRASH_STORE = "DULY_CRASH_STORE"
KEPT = 600  # Longer than Kubernetes waits between two restarts.
_LONGEST_ERROR = 600


class Crash(Struct, omit_defaults=True):
    error: str
    pool: str | None = None
    queues: list[str] = []  # With no pool and no queues, the worker was to serve them all.
    repeated: bool = False
    from_platform: bool = False  # Which seldom knows more than an exit status.
    module: str = ""  # The app's, if its namespace was a guess. Other apps then ignore the record.

    @property
    def key(self) -> str:
        source = "platform" if self.from_platform else "worker"
        return f"{CRASH}{source}/{digest({'': [self.pool, self.queues, self.module]}, None)}"

    def affects(self, catalog: Catalog, queue: str) -> bool:
        if queue not in catalog.queues:
            return False
        if self.pool:
            return catalog.pool_of(queue).name == self.pool
        return not self.queues or queue in self.queues

    def is_mended_by(self, pool: str | None, queues: Collection[str]) -> bool:
        """Whether a worker that has started, with this pool and queues, shows it to be over."""
        if self.pool:  # A queue's own pool has its name.
            return self.pool == pool or self.pool in queues
        return not self.queues or any(queue in queues for queue in self.queues)

    def put(self, ttl: float = KEPT) -> Put:
        return Put(self.key, dump(self), ttl)

    def drop(self) -> Drop:
        return Drop(self.key)


def safe_error(text: str) -> str:
    """An error at start-up is apt to quote a setting."""
    return storable(scrub(text, secrets_in_environment()), _LONGEST_ERROR)


def read_crashes(store: RecordStore) -> list[Crash]:
    """The workers' own come first."""
    found = (parse(key, text, Crash) for key, text in store.records(CRASH).items())
    ours = [it for it in found if it and (not it.module or it.module in sys.modules)]
    return sorted(ours, key=lambda crash: crash.from_platform)
