"""Duly as a Django app. Its public names are `app`, `Backend` and the module `urls`."""

import os

from duly.model.errors import Error, needs_extra

with needs_extra("django", "duly.interop.django"):
    import django
    from django.apps import apps as _apps
    from django.conf import ENVIRONMENT_VARIABLE, settings

if not (settings.configured or os.environ.get(ENVIRONMENT_VARIABLE)):
    raise Error(
        "Django's settings were not named. Run `python manage.py duly`, "
        f"or set {ENVIRONMENT_VARIABLE} to a module like mysite.settings."
    )

from duly.interop.django.assembly import make_app

__all__ = ["app"]

app = make_app()


def __getattr__(name: str) -> type:
    # On demand, since before Django 6 the Tasks API is a package that a project may not have.
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from duly.interop.django.backend import Backend

    return Backend


# A worker is a fresh interpreter that imports this and nothing else. It comes last, because
# the jobs that Django then finds import `app` from here.
if not _apps.loading:
    django.setup()
