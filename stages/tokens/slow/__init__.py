"""The ids that transformers 4 gave, under any installed version: the papers' code was run with it."""
