"""Which releases of the runtime run a file. `calibration/runtimes.py` checks this on each wheel."""
