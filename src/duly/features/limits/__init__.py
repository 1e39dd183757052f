"""Rate limits, concurrency limits and FIFO groups. A job waits in a lane until it is admitted.

`handover` passes a permit on as its holder ends. All else is the work of the `limiter`, which
takes wake-ups from its `inbox` and gives their lanes to `admission`, unless `shortcut` can serve.
"""
