"""For each family of tool calls: a small chat template, its tokens, and a reply as such a model writes it.

The templates are ours. They have each family's markup and its demands on messages, and none of its prose.
"""

import dataclasses
import json
import re

import tokenizers
import transformers

_ANCHORS = [f"<|reply+{length}|>" for length in range(48)]
_WANTS_DICT = "{% if c.arguments is not mapping %}{{ raise_exception('arguments must be a dict') }}{% endif %}"
_WANTS_ID = "{% if call.id | length != 9 %}{{ raise_exception('an id has 9 letters and digits') }}{% endif %}"
_ONE_CALL = "{% if not loop.first %}{{ raise_exception('one call a turn') }}{% endif %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


@dataclasses.dataclass(frozen=True)
class Style:
    """Pieces of Jinja, in which `m` is a message and `c` a call's function. `@` begins a generation prompt."""

    special: str  # The end token is first.
    tags: str  # Added tokens that are not special.
    turn: str
    assistant: str  # Has CALLS.
    call: str
    result: str
    opening: str
    tools: str = "{{ tools | tojson }}"
    last: str | None = None  # The token that ends a reply with calls.
    thought: str = ""  # A reply's reasoning, from where the default prompt leaves off.
    frame: str = "{}"  # A reply's calls.
    between: str = ""
    answer: str = "{}"

    @property
    def template(self):
        calls = "{% for call in m.tool_calls or [] %}{% set c = call.function %}" + self.call + "{% endfor %}"
        tools = self.tools and "{% if tools %}" + self.tools + "{% endif %}"
        source = (
            tools + "{% for m in messages %}"
            "{% if m.role == 'assistant' %}" + self.assistant.replace("CALLS%", calls) + "{% elif m.role == 'tool' %}"
            f"{self.result}{{% else %}}{self.turn}{{% endif %}}{{% endfor %}}"
            "{% if add_generation_prompt %}" + self.opening + "{% endif %}"
        )
        source = re.sub("@([^{]*)", lambda found: _ANCHORS[self._length(found[1])] + found[1], source)
        return source.replace("%}\n", "%}{{ '\\n' }}")  # Jinja would drop the line break after a block.

    def _length(self, text):
        for name in f"{self.special} {self.tags}".split():
            text = text.replace(name, ".")
        return len(text.encode())

    def tokenizer(self, words=(), template=None, pieces=()):
        """A token for each byte, marker and word. `pieces` are ordinary tokens, which encoding never gives."""
        spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        names = [*sorted(spelling.alphabet()), *(spelling.pre_tokenize_str(piece)[0][0] for piece in pieces)]
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(dict.fromkeys(names))}, []))
        inner.pre_tokenizer = spelling
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens([*self.special.split(), *_ANCHORS])
        inner.add_tokens([*self.tags.split(), *words])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, eos_token=self.special.split()[0], chat_template=template or self.template
        )


def _each(pair):
    return _WANTS_DICT + "{% for k, v in c.arguments.items() %}" + pair + "{% endfor %}"


_HERMES = Style(
    special="<|im_end|> <|im_start|>",
    tags="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    turn="<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n",
    tools="<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n",
    assistant="<|im_start|>assistant\n" + _THOUGHT + "{{ m.content }}CALLS%<|im_end|>\n",
    call='\n<tool_call>\n{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>',
    result="<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response><|im_end|>\n",
    opening="{% if enable_thinking is false %}@<|im_start|>assistant\n<think>\n\n</think>\n\n"
    "{% else %}@<|im_start|>assistant\n{% endif %}",
    thought="<think>\n{}\n</think>\n\n",
    between="\n",
)
_GLM = Style(
    special="<|user|> <|system|> <|assistant|> <|observation|>",
    tags="<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    turn="<|{{ m.role }}|>{{ m.content }}",
    assistant="<|assistant|>" + _THOUGHT + "{{ m.content }}CALLS%",
    call="<tool_call>{{ c.name }}"
    + _each("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
    + "</tool_call>",
    result="<|observation|>{{ m.content }}",
    opening="{% if enable_thinking is false %}@<|assistant|></think>{% else %}@<|assistant|><think>{% endif %}",
    last="<|observation|>",
    thought="{}</think>",
)
_MISTRAL = Style(
    special="</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
    tags="",
    turn="[INST]{{ m.content }}[/INST]",
    assistant="{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}CALLS%</s>",
    call="[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
    result="[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]",
    opening="@",
    thought="[THINK]{}[/THINK]",
)
_DS = {name: f"<\uff5c{name.replace(' ', '▁')}\uff5c>" for name in ["end of sentence", "User", "Assistant", "tool sep"]}
_DS |= {
    name: f"<\uff5ctool▁{name.replace(' ', '▁')}\uff5c>"
    for name in ["calls begin", "calls end", "call begin", "call end", "output begin", "output end"]
}
_DEEPSEEK = Style(
    special=_DS["end of sentence"],
    tags=" ".join([*list(_DS.values())[1:], "<think>", "</think>"]),
    turn="{% if m.role == 'user' %}" + _DS["User"] + "{% endif %}{{ m.content }}",
    tools="",
    assistant=f"{_DS['Assistant']}{{{{ m.content }}}}{{% if m.tool_calls %}}{_DS['calls begin']}CALLS%"
    f"{_DS['calls end']}{{% endif %}}{_DS['end of sentence']}",
    call=_DS["call begin"] + "{{ c.name + '" + _DS["tool sep"] + "' + c.arguments }}" + _DS["call end"],
    result=_DS["output begin"] + "{{ m.content }}" + _DS["output end"],
    opening=f"{{% if thinking is false %}}@{_DS['Assistant']}</think>{{% else %}}@{_DS['Assistant']}<think>"
    "{% endif %}",
    thought="{}</think>",
    frame=_DS["calls begin"] + "{}" + _DS["calls end"],
)
_GEMMA_VALUE = (
    "{% for v in [c.arguments] recursive %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% set again = loop %}{% for k, e in v | dictsort %}{{ k }}:{{ again([e]) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}}{% elif v is sequence %}[{{ loop(v) }}]{% else %}{{ v | tojson }}{% endif %}"
    "{{ '' if loop.last else ',' }}{% endfor %}"
)

STYLES = {
    "hermes": _HERMES,
    "qwen-xml": dataclasses.replace(
        _HERMES,
        call="\n<tool_call>\n<function={{ c.name }}>\n"
        + _each("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        opening=_HERMES.opening.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"),
        thought="{}\n</think>\n\n",
    ),
    "llama": Style(
        special="<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
        tags="",
        turn="<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>",
        assistant="<|start_header_id|>assistant<|end_header_id|>\n\n{{ m.content }}CALLS%<|eot_id|>",
        call=_ONE_CALL + '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}',
        result="<|start_header_id|>ipython<|end_header_id|>\n\n{{ m.content }}<|eot_id|>",
        opening="@<|start_header_id|>assistant<|end_header_id|>\n\n",
        last="<|eom_id|>",
        frame="<|python_tag|>{}",
        between="; ",
    ),
    "llama4": Style(
        special="<|eot|> <|eom|> <|header_start|> <|header_end|> <|python_start|> <|python_end|>",
        tags="",
        turn="<|header_start|>{{ m.role }}<|header_end|>\n\n{{ m.content }}<|eot|>",
        assistant="<|header_start|>assistant<|header_end|>\n\n"
        "{{ '<|python_start|>' + m.content + '<|python_end|>' if m.tool_calls else m.content }}CALLS%<|eot|>",
        call='{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}',
        result="<|header_start|>ipython<|header_end|>\n\n{{ m.content }}<|eot|>",
        opening="@<|header_start|>assistant<|header_end|>\n\n",
        frame="<|python_end|>{}<|python_end|>",
    ),
    "mistral": _MISTRAL,
    "mistral-array": dataclasses.replace(
        _MISTRAL,
        assistant="{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS][CALLS%]{% endif %}</s>",
        call=_WANTS_ID + '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}, "id": "{{ call.id }}"}'
        "{{ '' if loop.last else ', ' }}",
        thought="",
        frame="[TOOL_CALLS][{}]",
        between=", ",
    ),
    "gemma4": Style(
        special='<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>',
        tags="",
        turn="<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n",
        assistant="<|turn>model\n{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
        "{{ m.content }}CALLS%<turn|>\n",
        call=_WANTS_DICT + "<|tool_call>call:{{ c.name }}" + _GEMMA_VALUE + "<tool_call|>",
        result='<|tool_response>response:{{ m.name }}{value:<|"|>{{ m.content }}<|"|>}',
        opening="{% if enable_thinking is false %}@<|turn>model\n<|channel>thought\n<channel|>"
        "{% else %}@<|turn>model\n{% endif %}",
        last="<|tool_response>",
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "harmony": Style(
        special="<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        tags="",
        turn="<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
        assistant="{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "{% endif %}{% if m.tool_calls %}CALLS%{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
        "<|end|>{% endif %}",
        call="{% if loop.first %}<|start|>assistant<|channel|>commentary to=functions.{{ c.name }} <|constrain|>json"
        "<|message|>{{ c.arguments | tojson }}<|call|>{% endif %}",
        result="<|start|>functions.{{ m.name }} to=assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>",
        opening="<|start|>system<|message|>Effort: {{ reasoning_effort or 'medium' }}<|end|>@<|start|>assistant",
        last="<|call|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3": dataclasses.replace(
        _DEEPSEEK,
        call=f"{_DS['call begin']}function{_DS['tool sep']}"
        + "{{ c.name }}\n```json\n{{ '' + c.arguments }}\n```"
        + _DS["call end"],
        between="\n",
    ),
    "glm-4.7": _GLM,
    "glm-4.5": dataclasses.replace(
        _GLM,
        call="\n<tool_call>{{ c.name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
        + "</tool_call>",
        opening=_GLM.opening.replace("<think>{% endif", "{% endif"),
        thought="\n<think>{}</think>\n",
        between="\n",
    ),
}


def anchors(tokenizer):
    """Each marks a generation prompt, and its place in this list is that prompt's length."""
    return tokenizer.convert_tokens_to_ids(_ANCHORS)


def _written_call(name, function, arguments):
    from transformers.utils.chat_template_utils import _compile_jinja_template

    source = ("{% for call in calls %}" + STYLES[name].call + "{% endfor %}").replace("%}\n", "%}{{ '\\n' }}")
    called = {
        "name": function,
        "arguments": json.dumps(arguments, ensure_ascii=False) if "deepseek" in name else arguments,
    }
    text = _compile_jinja_template(source).render(calls=[{"id": "a" * 9}], c=called)
    text = text.replace(f', "id": "{"a" * 9}"', "")  # The server gives a call its id.
    return text.strip().removeprefix("<|start|>assistant").removesuffix("<|call|>")


def reply(name, content="", *, calls=(), reasoning=None):
    """The text of a reply in a style. `calls` are pairs of a name and arguments. harmony has one call at most."""
    style = STYLES[name]
    thought = style.thought.format(reasoning or "") if reasoning or style.thought.startswith("{") else ""
    if not calls:
        return thought + style.answer.format(content)
    if content and name == "harmony":
        content = f"<|channel|>commentary<|message|>{content}<|end|><|start|>assistant"
    written = style.between.join(_written_call(name, *call) for call in calls)
    return thought + content + style.frame.format(written) + (style.last or "")
