"""A chat template made fit for LiteRT-LM, which renders it with MiniJinja."""

import json

from quantkit.decoders.text.codec import TextCodec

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
_BASE_MODEL = "{% for message in messages %}{{ message.content }}{% endfor %}"


def runtime_prompting(codec: TextCodec) -> tuple[int | None, str]:
    """The start token that LiteRT-LM is to send, and the template for what follows it."""
    template = codec.chat_template
    if template is None:
        return codec.start_token, _JOIN_PARTS + _BASE_MODEL
    names = "".join(
        f"{{% set {name} = {_literal(text)} %}}" for name, text in template.special_tokens.items()
    )
    return None, _JOIN_PARTS + names + template.source


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
