"""Running a file on the runtime of another Python, which has no quantkit."""
