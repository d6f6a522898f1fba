"""The stages, one to a module. Each exports its `STAGE`, which `stages/planning/stage.py` describes."""
