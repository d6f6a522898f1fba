"""`python -m stages.sample` is `lmstages sample`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("sample")
