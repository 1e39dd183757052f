"""Moving jobs from one store to another, so that stopping at any instant loses and repeats none.

A job is blocked at the source, copied blocked to the destination, removed from the source, and
only then unblocked. A workflow's steps are all blocked at once, and all unblocked at once.
`families.py` does the same for jobs that last, which have records and children.
"""
