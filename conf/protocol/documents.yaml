# Each document alone, in disjoint windows. A shorter last window is scored too.
windows: documents
documents: rows
