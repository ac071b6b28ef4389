"""`python -m quantkit`."""

from quantkit.cli import main

# Dask's worker processes import this module again.
if __name__ == "__main__":
    main()
