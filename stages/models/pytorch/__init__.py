"""Runs any torch module: finds its head, batches its windows, and measures its size and identity."""
