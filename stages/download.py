"""`python -m stages.download` is `lmstages download`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("download")
