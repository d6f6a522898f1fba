"""Freeze the model's tokenizer, without its name, so that every model that tokenizes alike shares later stages."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("tokenizer", __doc__)
