"""Runs a model on a back end: the choice of one, batching, and the check against fp32."""
