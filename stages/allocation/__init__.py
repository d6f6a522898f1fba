"""From the importance of a model's weights to an imatrix, and to the best type for each tensor of a file."""
