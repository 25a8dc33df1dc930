"""The formats of calls and of reasoning, and the signs by which a chat template shows its own."""

from dataclasses import dataclass, replace

from shardwise.text.supplements import deepseek_spelling
from shardwise.tools.gemma import Gemma
from shardwise.tools.harmony import Harmony
from shardwise.tools.notations import Envelope, Json, Named
from shardwise.tools.syntax import Calls, Thinking
from shardwise.tools.tagged import Tagged


@dataclass(frozen=True)
class Format:
    name: str
    sign: str  # A regular expression, for the template's rendering of a tool and a call.
    calls: Calls | Harmony
    end_tokens: tuple[str, ...] = ()  # They end a reply with calls, whatever the model's configuration says.


def _deepseek(name: str, sign: str, begin: str, middle: str, end: str, separator: str) -> Format:
    calls = Calls(
        Named(deepseek_spelling(middle), Json()),
        opening=deepseek_spelling("<|tool calls begin|>"),
        begin=deepseek_spelling(f"<|tool call begin|>{begin}"),
        end=deepseek_spelling(f"{end}<|tool call end|>"),
        separator=separator,
        closing=deepseek_spelling("<|tool calls end|>"),
    )
    return Format(name, deepseek_spelling(sign), calls)


def _glm(name: str, gap: str) -> Format:
    arguments = Tagged("<arg_key>", "</arg_key>", f"{gap}<arg_value>", "</arg_value>", after=gap, end="</tool_call>")
    calls = Calls(Named(gap, arguments), begin="<tool_call>", separator=gap)
    return Format(name, f"</arg_key>{gap}<arg_value>", calls, ("<|observation|>", "<|user|>"))


_QWEN_ARGUMENTS = Tagged("<parameter=", ">", "\n", "\n</parameter>", after="\n", end="</function>")
_MISTRAL_ARRAY = Calls(Envelope("arguments"), opening="[TOOL_CALLS][", separator=", ", closing="]")

FORMATS = (
    Format(
        "qwen-xml",
        r"<tool_call>\s*<function=",
        Calls(Named(">\n", _QWEN_ARGUMENTS), begin="<tool_call>\n<function=", end="\n</tool_call>", separator="\n"),
    ),
    _glm("glm-4.5", "\n"),
    _glm("glm-4.7", ""),
    Format(
        "hermes",
        r'<tool_call>\s*\{"(name|arguments)"',
        Calls(Envelope("arguments"), begin="<tool_call>\n", end="\n</tool_call>", separator="\n"),
    ),
    Format(
        "mistral",
        r"\[TOOL_CALLS\].*\[ARGS\]",
        Calls(Named("[ARGS]", Json(), id_marker="[CALL_ID]"), begin="[TOOL_CALLS]"),
    ),
    Format("mistral-array", r"\[TOOL_CALLS\]\[", _MISTRAL_ARRAY),
    Format("mistral-array", r"\[TOOL_CALLS\] \[", replace(_MISTRAL_ARRAY, opening="[TOOL_CALLS] [")),
    Format(
        "gemma4",
        r"<\|tool_call>call:",
        Calls(Named("", Gemma('<|"|>')), begin="<|tool_call>call:", end="<tool_call|>"),
        ("<|tool_response>", "<turn|>"),
    ),
    Format("harmony", r"<\|channel\|>commentary", Harmony(), ("<|call|>", "<|return|>")),
    _deepseek("deepseek-v3", "function<|tool sep|>", "function<|tool sep|>", "\n```json\n", "\n```", "\n"),
    _deepseek("deepseek-v3.1", "<|tool sep|>", "", "<|tool sep|>", "", ""),
    Format(
        "llama",
        r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"',
        Calls(Envelope("parameters", is_bare=True), opening="<|python_tag|>", separator="; "),
        ("<|eom_id|>", "<|eot_id|>"),
    ),
    Format(
        "llama4",
        r'<\|python_end\|>\{"name"',
        # Its template ends a turn's text with this marker, and the model may also end its calls with it.
        Calls(Envelope("parameters", is_bare=True), opening="<|python_end|>", closing="<|python_end|>"),
        ("<|eom|>", "<|eot|>"),
    ),
)

# A template that names either marker is that of a model that reasons.
THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)
