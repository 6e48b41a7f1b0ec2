"""Text in, facts out. Readers start no process."""
