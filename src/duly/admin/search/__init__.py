"""One search of waiting, running, dead and finished jobs, for the commands and the dashboard."""
