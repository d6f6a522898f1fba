"""Tokenize the documents into one flat array of ids."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("tokenize", __doc__)
