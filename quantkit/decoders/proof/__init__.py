"""Measure a decoder's file against float, on text that nothing was fitted to."""

from quantkit.decoders.proof.answers import Answers, ask_both, check_can_ask
from quantkit.decoders.proof.held_out import split_text
from quantkit.decoders.proof.scoring import TextScores, score

__all__ = ["Answers", "TextScores", "ask_both", "check_can_ask", "score", "split_text"]
