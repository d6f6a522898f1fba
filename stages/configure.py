"""`python -m stages.configure` is `lmstages configure`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("configure")
