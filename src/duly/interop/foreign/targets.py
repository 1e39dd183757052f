"""Targets as teams write them in queue names: within_5_seconds, less_than_five_minutes."""

import re
from contextlib import suppress

from duly.model.errors import InvalidArguments
from duly.model.units import seconds

_SMALL = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = (
    {"a": 1, "an": 1, "the": 1}
    | {word: n for n, word in enumerate(_SMALL.split(), 1)}
    | {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
)
_LEADS = "within|less ?than|lt|under|sla|latency"
_AT_ONCE = 1.0  # For within_0_seconds, which no queue could meet.


def target_in(name: str) -> float | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=\d)(?=[A-Za-z])", " ", name[:200])
    text = " ".join(re.findall(r"[a-z]+|\d+(?:\.\d+)?", spaced.lower()))
    words = "|".join(_NUMBERS)
    text = re.sub(rf"\b({_TENS.replace(' ', '|')})(?=(?:{words})\b)", r"\1 ", text)
    amount = rf"[\d.]+|half(?: an?)?|(?:{words})(?: (?:{words}))?"
    span = rf"((?:(?:{amount}) [a-z]+(?: |$))+)"
    match = re.search(rf"\b(?:{_LEADS}) {span}", text)
    if not (match := match or re.search(rf"\b{span}(?:sla|latency)\b", text)):
        return None
    parts = []
    with suppress(InvalidArguments):  # What follows the last unit is the rest of the name.
        for number, unit in re.findall(rf"({amount}) ([a-z]+)", match[1]):
            parts.append(seconds(f"{_value(number)} {unit}", "within"))
    return sum(parts) or _AT_ONCE if parts else None


def _value(number: str) -> object:
    if number.startswith("half"):
        return 0.5
    return number if number[0].isdigit() else sum(_NUMBERS[word] for word in number.split())
