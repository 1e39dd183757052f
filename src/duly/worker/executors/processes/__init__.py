"""Process slots: each runs one job at a time, on the main thread of a process of its own."""
