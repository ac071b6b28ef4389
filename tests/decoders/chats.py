"""Tiny tokenizers with a chosen chat template."""

import json

from tokenizers import Tokenizer, processors

from tests.decoders.checkpoints import CHAT_TEMPLATE, START, STOP, write_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def tokenizer_folder(folder, template=CHAT_TEMPLATE, adds_start=False, **settings):
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    settings = {"bos_token": START, "eos_token": STOP, "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if adds_start:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{START} $A", special_tokens=[(START, tokenizer.token_to_id(START))]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def first_turns(path, histories, message):
    """For each history, LiteRT-LM's prompt, the count of tokens it read, and the next turn."""
    import litert_lm

    turns, backend = [], litert_lm.Backend.CPU(thread_count=1)
    with litert_lm.Engine(str(path), backend=backend, cache_dir=":nocache") as engine:
        start = [] if engine.bos_token_id is None else [engine.bos_token_id]
        for history in histories:
            with engine.create_conversation(messages=history, max_output_tokens=1) as chat:
                prompt = start + engine.tokenize(chat.render_message_to_string(message))
                chat.send_message(message)
                turns.append((prompt, chat.token_count - 1, chat.render_message_to_string("Again")))
    return turns
