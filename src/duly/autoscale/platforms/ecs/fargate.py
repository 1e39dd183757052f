"""What Fargate allows a task."""

LONGEST_STOP = 120  # From TERM to KILL.
_GB = 1024
# For each number of CPU units, of which a core has 1,024, the megabytes that it can come with.
_SIZES = {
    256: [512, _GB, 2 * _GB],
    512: range(_GB, 4 * _GB + 1, _GB),
    1024: range(2 * _GB, 8 * _GB + 1, _GB),
    2048: range(4 * _GB, 16 * _GB + 1, _GB),
    4096: range(8 * _GB, 30 * _GB + 1, _GB),
    8192: range(16 * _GB, 60 * _GB + 1, 4 * _GB),
    16384: range(32 * _GB, 120 * _GB + 1, 8 * _GB),
}


def smallest_size(cores: float, megabytes: int) -> tuple[int, int] | None:
    """The CPU units and megabytes of the smallest task with at least this much."""
    sizes = ((units, memory) for units, choices in _SIZES.items() for memory in choices)
    return next((it for it in sizes if it[0] >= cores * 1024 and it[1] >= megabytes), None)
