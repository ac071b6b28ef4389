"""A chat template made fit for LiteRT-LM, which renders it with MiniJinja."""

import json
import re

from quantkit.decoders.text.codec import PROBE_CHAT, PROBE_REPLY, TextCodec

# LiteRT-LM gives a message's content as a list of parts, where templates expect a string.
_JOIN_PARTS = """\
{%- set quantkit = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set content -%}
    {%- if message.content is string -%}{{ message.content }}
    {%- else -%}{%- for part in message.content or [] -%}{{ part.text }}{%- endfor -%}
    {%- endif -%}
  {%- endset -%}
  {%- set quantkit.messages = quantkit.messages + [dict(message, content=content)] -%}
{%- endfor -%}
{%- set messages = quantkit.messages -%}
"""
_BASE_MODEL = "{{ messages|map(attribute='content')|join('\\n') }}"
_NEXT_TURN = {"role": "user", "content": "And now?"}

_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TAG = re.compile(rf"(?s)\{{#.*?#\}}|\{{[{{%](?:{_STRING}|[^'\"])*?[%}}]\}}")
# What LiteRT-LM does not respell by itself. Its own test for `none` is true only of the undefined.
_RESPELLINGS = {
    r"\bis\s+(not\s+)?none\b": r"is \1in([none, quantkit.undefined])",
    rf"\.get\(\s*({_STRING})\s*(,\s*[nN]one\s*)?\)": r"[\1]",
    rf"\.get\(\s*({_STRING})\s*,": r"[\1]|default(",
    r"\.(lower|upper|title|capitalize)\(\)": r"|\1",
}


def runtime_prompting(codec: TextCodec) -> tuple[int | None, str]:
    """The start token that LiteRT-LM is to send, and the template of all that follows it."""
    template = codec.chat_template
    if template is None:
        return codec.start_token, _JOIN_PARTS + _BASE_MODEL
    before = [_set(name, _literal(text)) for name, text in template.special_tokens.items()]
    after = []
    if tail := _unsettled_tail(codec):
        is_history = "messages and messages[-1].role == 'assistant' and not add_generation_prompt"
        before.append(_set("quantkit.ahead", is_history))
        longer = f"messages + [{_literal(_NEXT_TURN)}]"
        before.append(_set("messages", f"{longer} if quantkit.ahead else messages"))
        after.append(_set("prompt", f"prompt[:-{len(tail)}] if quantkit.ahead else prompt"))
    start_token = codec.start_token if _can_send_start(codec) else None
    if start_token is not None:
        count, start = len(codec.start_text), _literal(codec.start_text)
        after.append(_set("prompt", f"prompt[{count}:] if prompt[:{count}] == {start} else prompt"))
    # Jinja drops a last line break. The empty strings keep our tags from trimming the template.
    body = _TAG.sub(lambda tag: _respelled(tag[0]), template.source).removesuffix("\n")
    captured = "{% set prompt %}{{ '' }}" + body + "{{ '' }}{% endset %}"
    return start_token, "".join([_JOIN_PARTS, *before, captured, *after, "{{ prompt }}"])


def _can_send_start(codec: TextCodec) -> bool:
    """Whether the rest gives the same tokens alone. Some tokenizers put a space before a text."""
    text = codec.chat_text(PROBE_CHAT[:1], for_reply=True)
    return codec.encode(text)[1:] == codec.encode_bare(text.removeprefix(codec.start_text))


def _unsettled_tail(codec: TextCodec) -> str:
    """What `_NEXT_TURN` adds, if the template writes a reply otherwise once a turn follows it.

    LiteRT-LM finds a new turn's text by taking the history's from the whole chat's, and fails
    unless one starts with the other. So such a history is rendered with a turn more, then cut.
    """
    history = codec.chat_text(PROBE_CHAT, for_reply=False)
    longer = codec.chat_text([*PROBE_CHAT, _NEXT_TURN], for_reply=False)
    if longer.startswith(history):
        return ""
    closing, rest = (text.rpartition(PROBE_REPLY)[2] for text in (history, longer))
    return rest.removeprefix(closing)


def _respelled(tag: str) -> str:
    for pattern, spelling in _RESPELLINGS.items():
        quoted = [range(*string.span()) for string in re.finditer(_STRING, tag, re.S)]
        for match in reversed(list(re.finditer(pattern, tag))):
            if not any(match.start() in span for span in quoted):
                tag = tag[: match.start()] + match.expand(spelling) + tag[match.end() :]
    return tag


def _set(name: str, expression: str) -> str:
    return f"{{% set {name} = {expression} %}}"


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
