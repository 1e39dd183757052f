"""MySQL 8 and MariaDB 10.6, and later. A namespace is a prefix of the tables' names."""

from duly.stores.protocol import Store


def resolve(url: str) -> str:
    return "mysql://" + url.partition("://")[2]


def open_store(url: str, namespace: str) -> Store:
    from duly.stores.mysql.store import MysqlStore

    return MysqlStore(url, namespace)
