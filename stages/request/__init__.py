"""The one way to run a stage, which `dvc repro`, the commands and the Python API all use."""
