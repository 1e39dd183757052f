"""Speed, memory and recovery times, measured with real processes. See docs/performance.md."""
