"""The one path from a request to its outputs: check its steps, and find each in the cache or run it."""
