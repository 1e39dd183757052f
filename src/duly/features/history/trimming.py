"""Dropping the entries that are too old, or beyond the store's limit on size."""

from duly.stores.protocol import Store


def trim(store: Store, kept: float | None) -> bool:
    """One bounded turn. Says whether to take another at once."""
    return store.history.trim(store.now() - (kept or 0))
