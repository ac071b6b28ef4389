"""A .litertlm file on LiteRT-LM in this process. It aborts on much, so use a `Program`."""

from pathlib import Path
from typing import Any

import litert_lm


def open_session(path: Path, threads: int, libraries: object, arena: object) -> "ChatSession":
    return ChatSession(path, threads)


class ChatSession:
    """Each call is the first turn of a new conversation."""

    def __init__(self, path: Path, threads: int) -> None:
        litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
        backend = litert_lm.Backend.CPU(thread_count=threads)
        # Otherwise it leaves a copy of the packed weights beside the file.
        self._engine = litert_lm.Engine(str(path), backend=backend, cache_dir=":nocache")

    def answer(self, prompt: str, most_tokens: int) -> str:
        with self._conversation(max_output_tokens=most_tokens) as conversation:
            return str(conversation.send_message(prompt))

    def prompt_tokens(self, messages: list[dict[str, Any]]) -> list[int]:
        """What the model is given before it replies to the last message."""
        with self._conversation(messages=messages[:-1]) as conversation:
            text = conversation.render_message_to_string(messages[-1])
        start = self._engine.bos_token_id
        return ([] if start is None else [start]) + list(self._engine.tokenize(text))

    def _conversation(self, **options: Any) -> Any:
        greedy = litert_lm.SamplerConfig(top_k=1)
        return self._engine.create_conversation(sampler_config=greedy, **options)
