"""`python -m stages.cache` is `lmstages cache`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("cache")
