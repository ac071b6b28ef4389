"""One reader for each form of data. `paths` picks among files, and `objects` takes the rest."""
