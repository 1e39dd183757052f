"""Each route's query or action in `duly.admin`, and how its parameters are read."""

from duly.web.views import dead_letters, features, job, queues, search
from duly.web.views.common import Actions, Views

VIEWS: Views = queues.VIEWS | search.VIEWS | job.VIEWS | dead_letters.VIEWS | features.VIEWS
ACTIONS: Actions = queues.ACTIONS | job.ACTIONS | dead_letters.ACTIONS | features.ACTIONS
# Those that need only a system's metrics. Sidekiq's and Celery's queue names may have slashes.
METRICS_VIEWS: Views = {
    "/overview": VIEWS["/overview"],
    "/queues/{queue:path}": VIEWS["/queues/{queue}"],
    "/workers": VIEWS["/workers"],
}
