"""Seeded text that does not repeat."""

import numpy as np

_WORDS = "the an inner other water then in under anything there winter and river thin"


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(_WORDS.split(), words))
