"""`python -m stages.tokenizer` is `lmstages tokenizer`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("tokenizer")
