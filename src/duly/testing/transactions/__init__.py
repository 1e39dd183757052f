"""Keeping a job or a signal out of the test's store until its transaction commits."""
