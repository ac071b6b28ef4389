"""Read a Hugging Face folder as a `Decoder`. No code from the folder runs."""

from quantkit.decoders.checkpoint.reading import checkpoint_files, is_checkpoint, read_checkpoint

__all__ = ["checkpoint_files", "is_checkpoint", "read_checkpoint"]
