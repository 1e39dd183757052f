"""Debounced jobs. A call changes the job that waits for its key, or else makes the next one.

The jobs of one key are a FIFO group, so a run with older arguments ends before a newer one starts.
"""
