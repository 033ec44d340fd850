"""The Flow's front: gRPC and HTTP, auth, limits, admission and routing."""
