"""Every kind of connection that a caller may hold, behind one set of verbs."""

import asyncio
import contextlib
import inspect
import sqlite3
import sys
from urllib.parse import urlsplit

import django
import psycopg
import pymysql
import sqlalchemy
from django.conf import settings
from django.db.utils import ConnectionHandler
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine


class Caller:
    """Holds a connection, which is in autocommit only if its kind says so."""

    def __init__(self, kind, url):
        self._stack = contextlib.ExitStack()
        self._runner = self._stack.enter_context(asyncio.Runner())
        self.is_async = "async" in kind or "aio" in kind
        self._autocommit = "autocommit" in kind
        library, *self._details = kind.split()
        self.connection = getattr(self, f"_open_{library}")(url)

    def close(self):
        self._stack.close()

    def finish(self, value):
        async def wait():
            return await value

        return self._runner.run(wait()) if inspect.isawaitable(value) else value

    def enqueue(self, job, *arguments):
        enqueuer = job.with_options(connection=self.connection)
        return self.finish((enqueuer.aenqueue if self.is_async else enqueuer.enqueue)(*arguments))

    def enqueue_many(self, app, calls):
        method = app.aenqueue_many if self.is_async else app.enqueue_many
        return self.finish(method(calls, connection=self.connection))

    def send(self, handle, *signal):
        method = handle.asend if self.is_async else handle.send
        self.finish(method(*signal, connection=self.connection))

    def execute(self, statement):
        if hasattr(self.connection, "cursor"):
            self.finish(self.connection.cursor().execute(statement))
        else:
            self.finish(self.connection.execute(sqlalchemy.text(statement)))

    def commit(self):
        self.finish(self.connection.commit())

    def rollback(self):
        self.finish(self.connection.rollback())

    def _closed_later(self, connection):
        self._stack.callback(lambda: self.finish(connection.close()))
        return connection

    def _open_sqlite3(self, url):
        mode = {"autocommit": True} if sys.version_info >= (3, 12) else {"isolation_level": None}
        path = url.removeprefix("sqlite:///")
        connection = sqlite3.connect(path, **mode if self._autocommit else {})
        connection.row_factory = lambda cursor, row: {"whole": row}
        return self._closed_later(connection)

    def _open_psycopg(self, url):
        kind = psycopg.AsyncConnection if self.is_async else psycopg.Connection
        connection = kind.connect(url, row_factory=dict_row, autocommit=self._autocommit)
        return self._closed_later(self.finish(connection))

    def _open_pymysql(self, url):
        parts = urlsplit(url)
        return self._closed_later(
            pymysql.connect(
                host=parts.hostname,
                port=parts.port,
                user=parts.username,
                password=parts.password,
                database=parts.path[1:],
                charset="latin1",
                use_unicode=False,
                autocommit=self._autocommit,
                cursorclass=pymysql.cursors.DictCursor,
            )
        )

    def _open_sqlalchemy(self, url):
        driver, holder = self._details[:2]
        create = create_async_engine if self.is_async else sqlalchemy.create_engine
        options = {"isolation_level": "AUTOCOMMIT"} if self._autocommit else {}
        engine = create(url.replace("://", f"+{driver}://"), **options)
        self._stack.callback(lambda: self.finish(engine.dispose()))
        if holder == "connection":
            return self._closed_later(self.finish(engine.connect()))
        if holder == "scoped":
            return self._closed_later(orm.scoped_session(orm.sessionmaker(engine)))
        return self._closed_later((AsyncSession if self.is_async else orm.Session)(engine))

    def _open_django(self, url):
        connection = django_connections(url)["default"]
        connection.set_autocommit(self._autocommit)
        return self._closed_later(connection)


def django_settings(url):
    parts = urlsplit(url)
    engine = {"sqlite": "sqlite3"}.get(parts.scheme, parts.scheme)
    return {
        "ENGINE": f"django.db.backends.{engine}",
        "NAME": parts.path[1:],
        "HOST": parts.hostname,
        "PORT": parts.port,
        "USER": parts.username,
        "PASSWORD": parts.password,
    }


def django_connections(url):
    if not settings.configured:
        pymysql.install_as_MySQLdb()
        settings.configure()
        django.setup()
    return ConnectionHandler({"default": django_settings(url)})
