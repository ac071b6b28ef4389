"""A .litertlm file on LiteRT-LM in this process. It aborts on much, so use a `Program`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import litert_lm

from quantkit.execution.runtimes.stderr import captured_stderr

_LOGGED_ERROR = re.compile(r"^E\d{4} [^\]]*\] (.*)", re.MULTILINE)


def open_session(path: Path, threads: int, libraries: object, arena: object) -> "ChatSession":
    return ChatSession(path, threads)


class ChatSession:
    """Each call is the first turn of a new conversation."""

    def __init__(self, path: Path, threads: int) -> None:
        litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
        backend = litert_lm.Backend.CPU(thread_count=threads)
        # With a cache, it would leave a copy of the packed weights beside the file.
        self._engine = _explained(
            lambda: litert_lm.Engine(str(path), backend, cache_dir=":nocache")
        )

    def answer(self, prompt: str, most_tokens: int) -> str:
        with self._conversation(most_tokens) as conversation:
            return str(_explained(lambda: conversation.send_message(prompt)))

    def prompt_tokens(self, prompt: str) -> list[int]:
        with self._conversation(1) as conversation:
            text = conversation.render_message_to_string(prompt)
        start = self._engine.bos_token_id
        return ([] if start is None else [start]) + list(self._engine.tokenize(text))

    def _conversation(self, most_tokens: int) -> Any:
        options = {
            "sampler_config": litert_lm.SamplerConfig(top_k=1),
            "max_output_tokens": most_tokens,
        }
        return _explained(lambda: self._engine.create_conversation(**options))


def _explained(call: Callable[[], Any]) -> Any:
    """Its exceptions say only that a call failed. The cause is in its log, above a trace."""
    outcome: list[Any] = []

    def attempt() -> None:
        try:
            outcome.append(call())
        except RuntimeError as error:
            outcome.append(error)

    log = captured_stderr(attempt)
    if isinstance(outcome[0], RuntimeError):
        raise RuntimeError(" ".join(_LOGGED_ERROR.findall(log)[-2:]) or str(outcome[0]))
    return outcome[0]
