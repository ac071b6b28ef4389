"""Seeded text that does not repeat."""

import numpy as np

_SYLLABLES = "the an in er o wa ter un der ing win and ri ver th s e a"


def prose(words, seed=0):
    pairs = np.random.default_rng(seed).choice(_SYLLABLES.split(), (words, 2))
    return " ".join(map("".join, pairs))
