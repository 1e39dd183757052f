"""Targets as teams write them in queue names: within_5_seconds, less_than_five_minutes."""

import re
from contextlib import suppress

from duly.model.errors import InvalidArguments
from duly.model.units import positive_seconds

_SMALL = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = (
    {"a": 1, "an": 1}
    | {word: n for n, word in enumerate(_SMALL.split(), 1)}
    | {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
)
_LEADS = r"(?:^| )(?:within|less than|under|sla|latency) "


def target_in(name: str) -> float | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=\d)(?=[A-Za-z])", " ", name[:200])
    text = " ".join(re.findall(r"[a-z]+|\d+(?:\.\d+)?", spaced.lower()))
    words = "|".join(_NUMBERS)
    amount = rf"[\d.]+|half(?: an?)?|(?:{words})(?: (?:{words}))?"
    if not (match := re.search(rf"{_LEADS}((?:(?:{amount}) [a-z]+(?: |$))+)", text)):
        return None
    total = 0.0
    with suppress(InvalidArguments):  # What follows the last unit is the rest of the name.
        for number, unit in re.findall(rf"({amount}) ([a-z]+)", match[1]):
            total += positive_seconds(f"{_value(number)} {unit}", "within")
    return total or None


def _value(number: str) -> object:
    if number.startswith("half"):
        return 0.5
    return number if number[0].isdigit() else sum(_NUMBERS[word] for word in number.split())
