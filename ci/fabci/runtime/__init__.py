"""One task's life: its settings, its chain, retries, and its end."""
