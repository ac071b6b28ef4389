"""Measure a decoder's file against float, on text that nothing was fitted to."""

from quantkit.decoders.proof.answers import Answers, ask_both, check_can_ask
from quantkit.decoders.proof.grades import TextFidelity
from quantkit.decoders.proof.held_out import TextSplit, split_text
from quantkit.decoders.proof.scoring import TextScores, score

__all__ = [
    "Answers",
    "TextFidelity",
    "TextScores",
    "TextSplit",
    "ask_both",
    "check_can_ask",
    "score",
    "split_text",
]
