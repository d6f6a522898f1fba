"""A file for each format, whose `FORMAT` is a subclass of `Format`."""
