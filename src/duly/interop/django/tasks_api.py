"""Django's Tasks API: its own from 6.0, and before that the backport's."""

from django import VERSION
from django.core.exceptions import ImproperlyConfigured

if VERSION >= (6, 0):
    from django.tasks import base, signals
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
    from django.utils.json import normalize_json
else:
    try:
        from django_tasks import base, signals
        from django_tasks.backends.base import BaseTaskBackend
        from django_tasks.exceptions import InvalidTaskError as InvalidTask
        from django_tasks.exceptions import TaskResultDoesNotExist
        from django_tasks.utils import normalize_json
    except ImportError:
        raise ImproperlyConfigured(
            "Before Django 6, tasks need their backport: pip install 'django-tasks>=0.12'."
        ) from None

__all__ = [
    "BaseTaskBackend",
    "InvalidTask",
    "TaskResultDoesNotExist",
    "base",
    "normalize_json",
    "signals",
]
