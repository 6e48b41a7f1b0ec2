"""What earlier runs came to, in one SQLite file under the state directory."""
