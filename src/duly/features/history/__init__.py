"""What became of jobs. model/history.py has the entries that these modules read and trim."""
