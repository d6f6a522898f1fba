"""Shared plumbing that knows nothing of stages."""
