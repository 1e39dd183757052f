"""Turns an entry of DATABASES into a store's URL."""

import configparser
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from duly.model.errors import Error
from duly.stores.durability import split_durable

Entry = Mapping[str, Any]

# Django's and psycopg's own. The rest of a PostgreSQL entry's OPTIONS are libpq's.
_NOT_LIBPQ = {"assume_role", "isolation_level", "pool", "server_side_binding"}
_NOT_LIBPQ |= {"autocommit", "prepare_threshold"}
_PORTS = {"postgresql": 5432, "mysql": 3306}
_KINDS = {"postgres": "postgresql", "mariadb": "mysql", "mysql2": "mysql"}


def url_of(entry: Entry) -> str:
    # By name, since a back end that wraps Django's may not be importable before the models are.
    engine = str(entry.get("ENGINE", ""))
    if "sqlite" in engine or "spatialite" in engine:
        name = str(entry.get("NAME", ""))
        if name in ("", ":memory:") or name.startswith("file:"):
            raise Error("Its NAME is not the path of a file that workers can share. Give it one.")
        return f"sqlite:///{name}"
    if "postg" in engine or "psql" in engine:
        return _postgres(entry)
    if "mysql" in engine:
        return _mysql(entry)
    raise Error(f"Its ENGINE is {engine!r}. Use PostgreSQL, MySQL or SQLite.")


def is_same_database(one: str, other: str) -> bool:
    """As the same user, too: another may have no rights to Duly's tables."""
    one, other = split_durable(one)[0], split_durable(other)[0]
    if one.startswith("sqlite") and other.startswith("sqlite"):
        return _file(one) == _file(other)
    try:
        return one == other or (_address(one), _account(one)) == (_address(other), _account(other))
    except ValueError:
        return False


def differs_only_in_address(one: str, other: str) -> bool:
    try:
        return not one.startswith("sqlite") and _account(one) == _account(other)
    except ValueError:
        return False


def _file(url: str) -> Path:
    return Path(url.partition(":///")[2]).resolve()


def _address(url: str) -> tuple[object, ...]:
    parts = urlsplit(url)
    query = parse_qs(parts.query)
    named = [query.get(key) for key in ("host", "hostaddr", "port", "unix_socket")]
    return parts.hostname, parts.port or _PORTS.get(_kind(url)), named


def _account(url: str) -> tuple[object, ...]:
    """Who connects, and to which of a server's databases. `options` may set a role or a schema."""
    parts = urlsplit(url)
    query = parse_qs(parts.query)
    named = [query.get(key) for key in ("user", "dbname", "service", "options")]
    return _kind(url), unquote(parts.username or ""), unquote(parts.path), named


def _kind(url: str) -> str:
    scheme = url.partition(":")[0]
    return _KINDS.get(scheme, scheme)


def _postgres(entry: Entry) -> str:
    given = entry.get("OPTIONS", {})
    query = {
        key: value
        for key, value in given.items()
        if key not in _NOT_LIBPQ and isinstance(value, str | int | PurePath)
    }
    if role := given.get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        query["options"] = f"{query.get('options', '')} -c role={escaped}".strip()
    host, port = str(entry.get("HOST") or ""), entry.get("PORT")
    if not host or host.startswith("/") or "," in host:  # A socket's folder, or several hosts.
        query |= {key: value for key, value in (("host", host), ("port", port)) if value}
        host, port = "", None
    return _url("postgresql", {**entry, "HOST": host, "PORT": port}, query)


def _mysql(entry: Entry) -> str:
    given = entry.get("OPTIONS", {})
    # In Django's order: OPTIONS, then the entry's own keys, then the option file.
    file = _option_file(given["read_default_file"]) if "read_default_file" in given else {}
    names = {"NAME": "database"} | {it: it.lower() for it in ("USER", "PASSWORD", "HOST", "PORT")}
    found = {
        key: given.get(name) or entry.get(key) or file.get(name) for key, name in names.items()
    }
    query = {"unix_socket": given.get("unix_socket") or file.get("socket")}
    if str(found["HOST"]).startswith("/"):
        query["unix_socket"], found["HOST"] = found["HOST"], None
    tls = given["ssl"] if isinstance(given.get("ssl"), Mapping) else {}
    for key in ("ca", "cert", "key"):
        query[f"ssl_{key}"] = tls.get(key) or given.get(f"ssl_{key}") or file.get(f"ssl-{key}")
    query["ssl_mode"] = given.get("ssl_mode") or file.get("ssl-mode")
    if not query["ssl_mode"] and (query["ssl_ca"] or query["ssl_cert"] or given.get("ssl")):
        strict = given.get("ssl_verify_identity") or tls.get("check_hostname")
        query["ssl_mode"] = (
            "verify_identity" if strict else "verify_ca" if query["ssl_ca"] else "required"
        )
    found["HOST"] = found["HOST"] or "localhost"
    return _url("mysql", found, {key: value for key, value in query.items() if value})


def _option_file(path: str) -> dict[str, str]:
    parser = configparser.RawConfigParser(allow_no_value=True, strict=False)
    try:
        parser.read(Path(path).expanduser())
        return {key: (value or "").strip("'\"") for key, value in parser.items("client")}
    except (configparser.Error, UnicodeError):  # Its message may quote the password's line.
        raise Error(f"{path} has no [client] section that can be read. Fix it.") from None


def _url(scheme: str, entry: Entry, query: Mapping[str, object]) -> str:
    user, password, name = (
        quote(str(entry.get(key) or ""), safe="") for key in ("USER", "PASSWORD", "NAME")
    )
    host, port = entry["HOST"], entry["PORT"]
    account = f"{user}:{password}@" if password else f"{user}@" if user else ""
    address = (f"[{host.strip('[]')}]" if ":" in host else host) + (f":{port}" if port else "")
    options = f"?{urlencode(query, quote_via=quote)}" if query else ""
    return f"{scheme}://{account}{address}/{name}{options}"
