"""Jobs that last: steps, sleeps, signals, child jobs and loops.

Such a job runs again from the top after each wait, retry or crash. Its journal, a record or two
for each thing that it has done, lets it pass over those. `client/run.py` has the calls.
"""
