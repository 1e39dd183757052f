"""Another job system's queues, watched and scaled but never consumed."""
