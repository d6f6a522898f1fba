"""Draw the calibration samples, and write them as input_ids.npy and samples.pt."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("sample", __doc__)
