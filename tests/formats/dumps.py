"""Each store's contents as text, written and loaded without any of Duly's code."""

import json
import sqlite3
import subprocess
from contextlib import closing

from bson import json_util

NAMESPACE = "kept"


class Sqlite:
    file = "sqlite.sql"

    def __init__(self, path):
        self._path, self.url = path, f"sqlite:///{path}"

    def dump(self):
        with closing(sqlite3.connect(self._path)) as database:
            return "\n".join(database.iterdump())

    def load(self, text):
        with closing(sqlite3.connect(self._path)) as database:
            database.executescript(text)


class Served:
    def __init__(self, server):
        self._server, self.url = server, server.url


class Redis(Served):
    file = "redis.jsonl"

    def dump(self):
        client, commands = self._server.client(), []
        for key in sorted(client.keys(f"duly:{{{NAMESPACE}}}:*")):
            match client.type(key):
                case b"string":
                    commands.append([b"SET", key, client.get(key)])
                case b"set":
                    commands.append([b"SADD", key, *sorted(client.smembers(key))])
                case b"hash":
                    commands += [[b"HSET", key, *pair] for pair in client.hgetall(key).items()]
                case _:
                    members = client.zrange(key, 0, -1, withscores=True, score_cast_func=bytes)
                    commands += [[b"ZADD", key, score, member] for member, score in members]
        return "\n".join(json.dumps([word.decode() for word in words]) for words in commands)

    def load(self, text):
        client = self._server.client()
        for line in text.splitlines():
            client.execute_command(*json.loads(line))


class Postgres(Served):
    file = "postgres.sql"

    def dump(self):
        program = self._server.program.with_name("pg_dump")
        options = f"--schema=duly_{NAMESPACE}", "--inserts", "--no-owner", "--no-privileges"
        lines = subprocess.check_output([program, *options, self.url], text=True).splitlines()
        return "\n".join(
            line for line in lines if line and not line.startswith(("--", "\\", "SET"))
        )

    def load(self, text):
        self._server.sql(f"SET check_function_bodies = false; {text}")


class Mysql(Served):
    file = "mysql.sql"

    def dump(self):
        statements = []
        for [table] in self._server.sql("SHOW TABLES LIKE %s", f"duly_{NAMESPACE}_%"):
            statements.append(self._server.sql(f"SHOW CREATE TABLE {table}")[0][1])
            columns = self._server.sql(f"SHOW COLUMNS FROM {table}")
            names = ", ".join(f"`{it[0]}`" for it in columns if "GENERATED" not in it[5])
            with closing(self._server.connect()) as connection:
                for row in self._server.sql(f"SELECT {names} FROM {table}"):
                    texts = [it.decode() if isinstance(it, bytes) else it for it in row]
                    statements.append(
                        f"INSERT INTO {table} ({names}) VALUES {connection.escape(texts)}"
                    )
        return ";\n".join(statements)

    def load(self, text):
        for statement in text.split(";\n"):
            self._server.sql(statement)


class Mongodb(Served):
    file = "mongodb.jsonl"

    def dump(self):
        commands = []
        with self._server.connect() as client:
            for name in sorted(client.shop.list_collection_names()):
                if name.startswith(f"duly_{NAMESPACE}."):
                    indexes = list(client.shop[name].list_indexes())
                    commands.append({"createIndexes": name, "indexes": indexes})
                    commands += [
                        {"insert": name, "documents": [it]} for it in client.shop[name].find()
                    ]
        exact = json_util.CANONICAL_JSON_OPTIONS
        return "\n".join(json_util.dumps(command, json_options=exact) for command in commands)

    def load(self, text):
        with self._server.connect() as client:
            for line in text.splitlines():
                client.shop.command(json_util.loads(line))


SERVED = {"redis": Redis, "postgres": Postgres, "mysql": Mysql, "mongodb": Mongodb}
