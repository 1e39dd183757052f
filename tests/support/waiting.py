import time


def wait_until(condition, what, timeout=60):
    """Returns the condition's first true value, or fails saying what it awaited."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.02)
    return value
