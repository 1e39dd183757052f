"""Whether jobs are starting on time, and if not, why: for people, pagers and Prometheus."""
