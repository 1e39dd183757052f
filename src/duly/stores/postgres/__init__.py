"""PostgreSQL 13 and later. A namespace is a schema, and each write is one call to a function."""

from duly.stores.protocol import Store


def resolve(url: str) -> str:
    return "postgresql://" + url.partition("://")[2]


def open_store(url: str, namespace: str) -> Store:
    from duly.stores.postgres.store import PostgresStore

    return PostgresStore(url, namespace)
