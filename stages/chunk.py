"""Plan the windows: chunks for training in the train branch, and the protocol's windows in the eval branch."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("chunk", __doc__)
