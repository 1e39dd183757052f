"""MongoDB, as a replica set. A namespace is a prefix of the collections' names.

Times are whole milliseconds. A job that is due later is stored as scheduled, and a claim moves it
to ready once its time has come, so the index that claims use holds only work that can start.
"""

from duly.stores.protocol import Store


def resolve(url: str) -> str:
    return url


def open_store(url: str, namespace: str) -> Store:
    from duly.stores.mongodb.store import MongoStore

    return MongoStore(url, namespace)
