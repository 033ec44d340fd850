"""The Flow's four stages, as Jina executors."""
