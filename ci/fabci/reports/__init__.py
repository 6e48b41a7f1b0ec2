"""The output directory and what people read: results.json, JUnit, the terminal."""
