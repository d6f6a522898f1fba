"""`python -m stages.detokenize` is `lmstages detokenize`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("detokenize")
