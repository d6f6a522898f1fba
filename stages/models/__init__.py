"""Where a model comes from: the hub, a folder or memory. Nothing here loads weights."""
