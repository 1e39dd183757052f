"""The dashboard, for staff: `path("jobs/", include("duly.interop.django.urls"))`."""

from functools import cache
from typing import Any

from asgiref.sync import async_to_sync
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.urls import NoReverseMatch, path, reverse

from duly.interop.django import app
from duly.interop.django.bridge import call_asgi
from duly.web import dashboard


@cache
def _site() -> Any:
    return dashboard(app, auth=lambda request: request.scope["is_staff"])


def view(request: Any, rest: str = "") -> Any:
    if not hasattr(request, "user"):
        raise ImproperlyConfigured(
            "Duly's dashboard can't tell who is staff. Add "
            "django.contrib.auth.middleware.AuthenticationMiddleware to MIDDLEWARE."
        )
    user = request.user
    is_staff = bool(user.is_active and getattr(user, "is_staff", False))
    response = async_to_sync(call_asgi)(_site(), request, rest, {"is_staff": is_staff})
    if response.status_code == 403 and not user.is_authenticated and not rest.startswith("api/"):
        return redirect_to_login(request.get_full_path(), _login_url())
    return response


def _login_url() -> str | None:
    try:
        return str(reverse("admin:login"))
    except NoReverseMatch:
        return None  # LOGIN_URL, then.


# The dashboard has its own CSRF token, and its own answer for a scraper with the metrics token.
vars(view).update(csrf_exempt=True, login_required=False)
for alias in connections:
    # On SQLite, ATOMIC_REQUESTS would hold the lock that the dashboard then waits for.
    transaction.non_atomic_requests(alias)(view)

app_name = "duly"
urlpatterns = [path("", view, name="dashboard"), path("<path:rest>", view)]
