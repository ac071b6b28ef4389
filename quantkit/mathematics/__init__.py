"""The mathematics of the accuracy methods, as functions of arrays. None of it sees a graph."""
