"""Starting, watching and ending processes, and the ledger of what a run holds."""
