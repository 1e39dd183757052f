"""A service for each pool, on Amazon ECS."""
