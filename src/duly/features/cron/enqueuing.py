"""What an app does around the storing of a tick's jobs, and what follows if that fails."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from duly.features.cron.schedules import Schedule
from duly.features.entries import Entry
from duly.model.changes import Change, Insert
from duly.model.errors import Error
from duly.model.secrets import secrets_in
from duly.runtime import logs


class Refused(Error):
    """Middleware raised before the jobs were stored. That has been logged."""


class NotStored(Error):
    """Middleware is shown this, so that it doesn't take the jobs for stored."""


class Enqueuing:
    """This one does nothing but write. The client's has an app's middleware and hooks."""

    def has_middleware(self) -> bool:
        return False

    def around(self, schedule: Schedule, entries: Sequence[Entry]) -> AbstractContextManager[None]:
        return nullcontext()

    def stored(self, inserts: Sequence[Insert]) -> None:
        pass

    def store(
        self,
        schedule: Schedule,
        entries: Sequence[Entry],
        write: Callable[[], Sequence[Change] | None],
    ) -> Sequence[Change] | None:
        """`write` returns its changes to jobs, or None if the store refused them. So does this."""
        if not entries:
            return write()
        changes, has_begun, has_ended = None, False, False
        try:
            with self.around(schedule, entries):
                has_begun = True
                changes, has_ended = write(), True
                if changes is None:
                    raise NotStored(
                        f"This job was not stored: the schedule {schedule.name} was edited "
                        "meanwhile, or another process took its tick."
                    )
        except NotStored:
            pass
        except (Exception, SystemExit) as error:
            if has_begun and not has_ended:
                raise  # The store failed, and not the middleware.
            secrets = secrets_in(schedule.payload, schedule.options.headers)
            summary, traceback = logs.describe(error, secrets)
            message = "enqueue middleware failed" if has_ended else "tick refused by middleware"
            about = {"schedule": schedule.name, "job": schedule.job}
            logs.error(message, **about, error=summary, traceback=traceback)
            if not has_ended:
                raise Refused(
                    f"{schedule.job} was not enqueued, as middleware raised {summary}"
                ) from None
        self.stored([it for it in changes or () if type(it) is Insert])
        return changes
