"""What the SQL databases share.

Statements write `?` for a value, `$jobs` for the namespace's table of that name, and
`$jobs/by_state` for that table read through that index. Times are whole milliseconds.

A job that is due later is stored as scheduled, and a claim moves it to ready once its time has
come, so the index that claims use holds only work that can start.
"""
