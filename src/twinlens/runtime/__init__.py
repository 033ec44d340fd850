"""Runs a Jina Flow. Every use of Jina's private classes is in this package."""
