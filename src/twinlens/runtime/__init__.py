"""Runs a Flow as processes: its replicas, the pools that reach them, and their supervisor."""
