"""Living beside other job systems."""
