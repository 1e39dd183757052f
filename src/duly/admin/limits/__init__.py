"""How much of each rate and concurrency limit is in use, key by key, and which jobs wait on it."""
