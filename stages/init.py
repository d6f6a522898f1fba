"""`python -m stages.init` is `lmstages init`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("init")
