"""Taking another job system's messages, and making Duly jobs of them."""
