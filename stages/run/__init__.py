"""The one path from a request to its outputs: resolve it into steps, and find each in the cache or run it."""
