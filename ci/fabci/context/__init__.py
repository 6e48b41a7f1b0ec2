"""What a running task works with, and how it records its suites."""
