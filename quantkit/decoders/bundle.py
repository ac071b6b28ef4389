"""A .litertlm file: a decoder with its tokenizer, stop tokens and chat template."""

import hashlib
import re
import uuid
from pathlib import Path
from typing import BinaryIO

from quantkit.decoders.text import TextCodec
from quantkit.decoders.text.minijinja import runtime_prompting
from quantkit.errors import QuantkitError
from quantkit.execution import Program
from quantkit.execution.runtimes import LITERT_LM
from quantkit.extras import LLM
from quantkit.files import atomic_output, needing_room, scratch_folder

# Sections start at multiples of this, and the header fits before the first.
_HEADER_BYTES = 16 << 10
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}")


def write_bundle(path: Path, tflite: Path, codec: TextCodec, context: int) -> None:
    LLM.require()
    from litert_lm_builder import LitertLmFileBuilder, TfLiteModelType

    with scratch_folder() as folder:
        metadata, tokenizer = folder / "metadata.pb", folder / "tokenizer.json"
        with needing_room():
            metadata.write_bytes(_metadata(codec, context))
            tokenizer.write_bytes(codec.as_json().encode())
        builder = LitertLmFileBuilder()
        builder.add_llm_metadata(str(metadata))
        builder.add_hf_tokenizer(str(tokenizer))
        builder.add_tflite_model(str(tflite), TfLiteModelType.PREFILL_DECODE)
        with atomic_output(path) as temporary, temporary.open("w+b") as stream:
            builder.build(stream)
            _identify_by_content(stream)


def bundle_overhead(codec: TextCodec, context: int) -> int:
    """The bytes that a bundle has besides its .tflite, which is its last section."""
    with scratch_folder() as folder:
        with needing_room():
            (folder / "empty.tflite").write_bytes(b"\0")
        write_bundle(folder / "empty.litertlm", folder / "empty.tflite", codec, context)
        return (folder / "empty.litertlm").stat().st_size - 1


class ChatProgram(Program):
    """A bundle on LiteRT-LM."""

    def __init__(self, threads: int = 1) -> None:
        super().__init__(LITERT_LM, threads)

    def answer(self, prompt: str, most_tokens: int) -> str:
        return str(self._call("answer", prompt, most_tokens))

    def prompt_tokens(self, prompt: str) -> list[int]:
        """What LiteRT-LM makes of a user's message, with its own Jinja and tokenizer."""
        return list(self._call("prompt_tokens", prompt))


def _metadata(codec: TextCodec, context: int) -> bytes:
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    if not codec.stop_tokens:
        raise QuantkitError(
            f"LiteRT-LM needs a stop token, and {codec.path} has no special token to serve as "
            'one. Put a generation_config.json with an "eos_token_id" beside it.'
        )
    start_token, template = runtime_prompting(codec)
    metadata = LlmMetadata(max_num_tokens=context, jinja_prompt_template=template)
    metadata.llm_model_type.generic_model.SetInParent()
    if start_token is not None:
        metadata.start_token.token_ids.ids.append(start_token)
    for token in codec.stop_tokens:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    return bytes(metadata.SerializeToString(deterministic=True))


def _identify_by_content(stream: BinaryIO) -> None:
    """The builder puts the time and a random id in the header, so no two files would be equal."""
    stream.seek(0)
    header, digest = stream.read(_HEADER_BYTES), hashlib.sha256()
    while chunk := stream.read(1 << 20):
        digest.update(chunk)
    header = _UUID.sub(str(uuid.UUID(bytes=digest.digest()[:16])).encode(), header)
    stream.seek(0)
    stream.write(_TIME.sub(b"1970-01-01T00:00:00.000000", header))
