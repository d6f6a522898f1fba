"""Runs steps through the cache. Nothing here names a stage."""
