"""DVC's cache as the only store: results, notes, remotes and maintenance."""
