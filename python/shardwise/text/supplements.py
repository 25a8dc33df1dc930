"""Jinja to run before a published chat template that leaves a part of tool use to the client.

As part of the template it may write control tokens, which no message may.
"""

import re

_DEEPSEEK_CALLS = {
    False: "NAME<|tool sep|>ARGUMENTS",
    True: "function<|tool sep|>NAME\\n```json\\nARGUMENTS\\n```",
}
_LIST_TOOLS = """\
{%- if tools %}{% set listing %}## Tools

These tools are available:
{% for tool in tools %}{% set function = tool.function or tool %}

### {{ function.name }}
Description: {{ function.description }}

Parameters: {{ (function.parameters or {}) | tojson }}
{% endfor %}

{{ 'To call a tool, write exactly this, with its NAME and a JSON object as its ARGUMENTS:\\nEXAMPLE' }}
{%- endset %}
{%- set given = messages[:1] | selectattr('role', 'eq', 'system') | map(attribute='content') | list %}
{%- set messages = [{'role': 'system', 'content': (given + [listing]) | join('\\n\\n')}] + messages[given | length:] %}
{%- endif %}"""
_SET_CONTENT = """\
{%- set changed = namespace(messages=[]) %}
{%- for message in messages %}CONTENT
{%- set changed.messages = changed.messages + [dict(message, content=content) if message.tool_calls else message] %}
{%- endfor %}
{%- set messages = changed.messages %}"""
_CALLS_AS_CONTENT = """\
{%- set content %}{{ message.content }}{% for call in message.tool_calls or [] %}
{{- ('\\n' if message.content or not loop.first else '') + '<tool_call>\\n' }}
{{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '\\n</tool_call>' }}
{%- endfor %}{% endset %}"""


def deepseek_spelling(text: str) -> str:
    """DeepSeek writes `<|a b|>` with full-width bars, and SentencePiece's mark for the space."""
    return re.sub(r"<\|(.*?)\|>", lambda name: f"<\uff5c{name[1].replace(' ', '▁')}\uff5c>", text)


def supplemented(source: str) -> str:
    if deepseek_spelling("<|tool sep|>") in source and not re.search(r"\btools\b", source):
        call = _DEEPSEEK_CALLS["```json" in source]
        example = f"<|tool calls begin|><|tool call begin|>{call}<|tool call end|><|tool calls end|>"
        if "'assistant' and message['content'] is none" in source:  # Only then does it show calls.
            source = _SET_CONTENT.replace("CONTENT", "{% set content = none %}") + source
        return _LIST_TOOLS.replace("EXAMPLE", deepseek_spelling(example)) + source
    if '<tool_call>\\n{\\"name\\"' in source and "tool_calls" not in source:  # SmolLM3 asks for calls, and shows none.
        return _SET_CONTENT.replace("CONTENT", _CALLS_AS_CONTENT) + source
    return source
