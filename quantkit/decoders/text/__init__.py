"""Text for a decoder: its tokenizer, its chat template, and samples as runs of tokens."""

from quantkit.decoders.text.codec import TextCodec, open_tokenizer, tokenizer_files
from quantkit.decoders.text.runs import read_runs

__all__ = ["TextCodec", "open_tokenizer", "read_runs", "tokenizer_files"]
