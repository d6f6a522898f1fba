"""The kinds of model, one class for each, and how a name is resolved to one of them."""
