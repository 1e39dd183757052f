"""What a test observed, in a form that can be compared with a later look."""

import copy
from collections.abc import Iterator, MappingView
from typing import Any

from duly.model.errors import InvalidArguments


def snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: snapshot(member) for key, member in value.items()}
    is_query_set = hasattr(type(value), "values_list")
    if is_query_set or isinstance(value, list | tuple | Iterator | MappingView):
        return [snapshot(member) for member in (value.all() if is_query_set else value)]
    # Django's models are equal if their keys are, whatever else has changed.
    if fields := getattr(getattr(type(value), "_meta", None), "concrete_fields", None):
        return {field.attname: snapshot(getattr(value, field.attname)) for field in fields}
    if (copied := copy.deepcopy(value)) != value and copied is not value:
        raise InvalidArguments(
            f"observe() returned a {type(value).__name__}, which is equal only to itself. "
            "Return plain values, such as the fields that the job changes."
        )
    return copied
