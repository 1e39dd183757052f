"""Plain values, with no input or output."""
