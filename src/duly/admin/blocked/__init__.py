"""Why jobs are blocked: `reasons` explains one job, and `queues` sums up a queue."""
