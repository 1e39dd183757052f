"""A supervisor that runs no user code, and the child processes that run the jobs."""
