"""Workers, as their leases describe them."""

import msgspec
from msgspec import Struct

from duly.model.queues import Pool
from duly.model.routes import addresses, split
from duly.stores.protocol import Owner, Stats
from duly.stores.records import parse


class Worker(Struct, omit_defaults=True):
    """Each of a worker's processes has a lease, and describes its own share."""

    name: str
    host: str
    pid: int
    queues: list[str]
    inherited: list[str] = []  # Queues that have left the code, and that it drains.
    pool: str | None = None
    slots: int = 0  # Zero until its start hooks have run, and again once it is stopping.
    memory: int = 0
    running: int = msgspec.field(default=0, name="held")
    grace: float = 0
    tags: list[str] = []
    in_hand: dict[str, int] = {}  # By queue, the running jobs that only a broker has.
    heads: dict[str, float] = {}  # By queue, when the last message that it received was sent.
    receiving: bool = False  # It may start a broker's job without the store knowing.
    # For each queue whose slots here all wait for other jobs' results, the queues of those jobs.
    waits_for: dict[str, list[str]] = {}

    def belongs_to(self, pool: Pool) -> bool:
        return self.pool == pool.name if self.pool else set(pool.queues).issuperset(self.queues)

    def serves(self, queue: str) -> bool:
        queue, address = split(queue)
        if address and address not in addresses(self.host, self.name, self.tags):
            return False
        return self.slots > 0 and (queue in self.queues or queue in self.inherited)


read_worker = msgspec.json.Decoder(Worker).decode


def worker_of(owner: Owner) -> Worker:
    """If its lease can't be read, a worker that serves nothing."""
    return _parse(owner) or Worker(owner.id, "", 0, [])


def _parse(owner: Owner) -> Worker | None:
    return parse(f"of the lease {owner.id}", owner.info, Worker)


def deadlocked_queues(stats: Stats) -> set[str]:
    """Those whose every slot waits for the result of a job that has no slot for the same reason."""
    shares = [share for owner in stats.owners if owner.alive and (share := _parse(owner))]
    found = {queue for share in shares for queue in share.waits_for}

    def can_move(queue: str) -> bool:
        awaited = [it.waits_for.get(queue) for it in shares if it.serves(queue)]
        return not all(queues and found.issuperset(queues) for queues in awaited)

    while free := set(filter(can_move, found)):
        found -= free
    return found


def live_workers(stats: Stats) -> dict[str, Worker]:
    workers: dict[str, Worker] = {}
    for owner in stats.owners:
        if owner.alive and (share := _parse(owner)):
            worker = workers.setdefault(share.name, share)
            worker.running += owner.running + sum(share.in_hand.values())
            if worker is not share:
                worker.slots += share.slots
                worker.memory += share.memory
                worker.receiving |= share.receiving
                for queue, count in share.in_hand.items():
                    worker.in_hand[queue] = worker.in_hand.get(queue, 0) + count
    return workers
