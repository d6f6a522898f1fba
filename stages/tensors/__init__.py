"""Which tensors of a model lose the quality: their differences from a reference, and the KL divergence of each."""
