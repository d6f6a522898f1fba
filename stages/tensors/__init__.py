"""What one backward pass says about a model's tensors: how much each weight matters, and which tensors lose quality."""
