"""`python -m stages.chunk` is `lmstages chunk`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("chunk")
