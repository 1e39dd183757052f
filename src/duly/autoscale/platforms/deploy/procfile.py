"""A Procfile, for Heroku or Scalingo."""

import shlex
from typing import NamedTuple

from duly.autoscale.platforms import formation, naming
from duly.autoscale.platforms.deploy.spec import EVERY_ADDRESS, AppSpec, heading, stop_time
from duly.model.errors import InvalidArguments
from duly.model.units import spell
from duly.runtime import timing


class _Dialect(NamedTuple):
    release: str
    own_name: str
    settings: str
    start: str
    resize: str


DIALECTS = {
    "heroku": _Dialect(
        "release",
        "DYNO",
        "HEROKU_APP_NAME, HEROKU_API_KEY",
        "heroku ps:scale autoscaler=1",
        "heroku ps:type {kind}={size}",
    ),
    "scalingo": _Dialect(
        "postdeploy",
        "CONTAINER",
        "SCALINGO_API_TOKEN",
        "scalingo scale autoscaler:1",
        "scalingo scale {kind}:1:{size}",
    ),
}


def procfile(app: AppSpec, platform: str) -> str:
    dialect = DIALECTS[platform]
    if stop_time(app.grace) > formation.GRACE:
        raise InvalidArguments(
            f"{platform.title()} kills a worker {spell(formation.GRACE)} after TERM. "
            f"Give a --grace of at most {spell(formation.GRACE - timing.EXIT)}."
        )
    pools = app.core.catalog.pools()
    naming.check_distinct((pool.name for pool in pools), naming.process_type)
    lines = [
        f"{dialect.release}: {shlex.join(app.command('migrate'))}",
        f"autoscaler: {shlex.join(app.command('autoscale', '--platform', platform))}",
        "# If the app has a web process of its own, keep that, and mount the dashboard in it.",
        f'web: {shlex.join(app.dashboard("--host", EVERY_ADDRESS))} --port "$PORT"',
    ]
    for pool in pools:
        kind, command = naming.process_type(pool.name), app.worker(pool, app.grace)
        if size := pool.sizing.size:
            lines.append("# " + dialect.resize.format(kind=kind, size=shlex.quote(size)))
        lines.append(f'{kind}: {shlex.join(command)} --name "${dialect.own_name}"')
    return heading(
        "procfile",
        f"Set DULY_URL, DULY_WEB_PASSWORD, {dialect.settings}.",
        f"After the first deploy, run: {dialect.start}",
    ) + "".join(f"{line}\n" for line in lines)
