"""The accuracy methods, as functions of arrays. None of them sees a graph."""
