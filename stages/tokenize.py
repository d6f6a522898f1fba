"""`python -m stages.tokenize` is `lmstages tokenize`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("tokenize")
