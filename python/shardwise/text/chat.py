"""Messages as a prompt in which only the chat template writes control tokens.

A template may trim, split and join the caller's text, so no search of the messages can tell what they will spell.
Instead the chat is rendered a second time with that text blanked out. The control tokens that remain are the
template's own, and any other is encoded as text.
"""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from shardwise._util import arguments
from shardwise.errors import InputError
from shardwise.text.conventions import Conventions
from shardwise.text.markers import Marker, Markers
from shardwise.text.masking import ROLES, Mask, blanked, inert_test, told_apart
from shardwise.text.media import ChatImages, take_sources, with_sources
from shardwise.text.messages import adapted
from shardwise.text.supplements import supplemented

_CALL_FIELDS = ("tool_calls", "tool_call_id", "name")
_TURNS = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "user")]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    continue_final_message: bool
    add_generation_prompt: bool
    variables: Mapping[str, Any]
    images: ChatImages | None = field(default=None, repr=False)


def _string_literals(source: str) -> set[str]:
    """The only text that a template can look for in a message."""
    with contextlib.suppress(jinja2.TemplateSyntaxError):  # Rendering reports it.
        return {token.value for token in jinja2.Environment().lexer.tokenize(source) if token.type == "string"}
    return set()


def _tokens(markers: Sequence[Marker]) -> list[int]:
    return [marker.token for marker in markers]


def _lines_up(text: str, masked: str, own: Sequence[Marker]) -> bool:
    """Whether the template treated the blanks as it treated the text, so that a place means the same in both."""
    return blanked(text) == blanked(masked) and all(text[start:end] == masked[start:end] for _, start, end in own)


def _with_margins(text: str, own: Sequence[Marker], images: ChatImages) -> tuple[str, list[Marker]]:
    """The margins go into the text, since a tokenizer may merge them with what stands beside them."""
    pieces, markers, place, shift = [], [], 0, 0
    for token, start, end in own:
        margin = images.margin if token == images.placeholder else ""
        pieces += [text[place:start], margin, text[start:end], margin]
        markers.append(Marker(token, start + shift + len(margin), end + shift + len(margin)))
        place, shift = end, shift + 2 * len(margin)
    return "".join([*pieces, text[place:]]), markers


class ChatTemplate:
    """Control tokens are the special tokens, and the other added tokens that the template writes as markup."""

    def __init__(self, pretrained: Any, special: Collection[int]) -> None:
        self._pretrained = pretrained
        templates = pretrained.chat_template
        published = templates.values() if isinstance(templates, Mapping) else [templates]
        self._sources = {source: supplemented(source) for source in published}
        sources = list(self._sources.values())
        literals = {literal for source in sources for literal in _string_literals(source)}
        written, turns = "\n".join([*sources, *literals]), self._render_plain(_TURNS) or self._render_plain(_TURNS[1:])
        self.written = written
        self.conventions = Conventions(self._apply, literals)
        markup = {
            index: name
            for index, token in pretrained.added_tokens_decoder.items()
            if len(name := token.content.strip()) > 1 and not name.isalnum() and (name in written or name in turns)
        }
        self.control_tokens = frozenset({*special, *markup})
        self._markers = Markers(pretrained, self.control_tokens)
        # Tags such as <think> are in the text of the model's replies, and are tokens again when a reply comes back.
        self._tags = {name: index for index, name in markup.items() if index not in special}
        self._reply_tags = {name for name in self._tags if turns and not self._marks_turns(name, turns)}

        names = [name.lower() for name in self._markers.names.values()]
        self._is_inert = inert_test(names)
        starts = tuple({name[:length] for name in names for length in range(1, len(name) + 1)})

        def is_risky(literal: str) -> bool:
            return literal.endswith(starts) or any(name in literal for name in names)

        words = {word.lower() for literal in literals for word in literal.split()}
        self._risky_words = sorted(filter(is_risky, words))
        self._safe_words = words.difference(self._risky_words)
        self._safe_values = {literal.lower() for literal in literals if not is_risky(literal.lower())}
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, *pretrained.special_tokens_map, "self", "messages", "conversations"}
        self._reserved -= {"tools", "documents"}  # These only go on to the template.

    def _marks_turns(self, tag: str, turns: str) -> bool:
        """A plain turn may also hold an empty pair, such as <think></think>, that belongs to the reply."""
        word = tag.strip("</>")
        is_paired = {f"<{word}>", f"</{word}>"} <= self._tags.keys()
        if not is_paired or word.lower() in ROLES:
            return tag in turns
        return tag in self._render_plain([{"role": "user", "content": "x"}])

    def _apply(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        """A tokenizer may have a template of its own for chats with tools."""
        source = self._sources[self._pretrained.get_chat_template(tools=options.get("tools"))]
        return self._pretrained.apply_chat_template(messages, chat_template=source, **options)

    def _render_plain(self, messages: list[dict[str, str]]) -> str:
        with contextlib.suppress(Exception):  # Some templates refuse a system message.
            return str(self._pretrained.apply_chat_template(messages, tokenize=False))
        return ""

    def chat(
        self,
        messages: Any,
        continue_final_message: Any,
        variables: Any,
        *,
        add_generation_prompt: bool | None,
        tools: Sequence[Mapping[str, Any]] | None,
        reasoning_effort: str | None,
        images: ChatImages | None = None,
    ) -> Chat:
        """Checks a caller's arguments, and puts them as the template wants them."""
        if not isinstance(messages, list | tuple) or not all(isinstance(entry, Mapping) for entry in messages):
            raise arguments.wrong_type("messages", messages, 'a list such as [{"role": "user", "content": "Hi"}]')
        if not messages or not all("role" in m and ("content" in m or m.get("tool_calls")) for m in messages):
            raise InputError('messages must hold at least one message, each with a "role" and a "content"')
        messages = list(with_sources(messages, takes_images=images is not None))
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise arguments.wrong_type("chat_template_kwargs", variables, 'a dict such as {"enable_thinking": False}')
        if reserved := sorted(self._reserved.intersection(variables)):
            raise InputError(f"chat_template_kwargs cannot set {reserved[0]}, which is not the template's; omit it")
        continued = arguments.flag("continue_final_message", continue_final_message)
        if reasoning_effort is not None:
            variables = {**self.conventions.effort_variables(reasoning_effort), **variables}
        if tools:
            if "tools" in variables:
                raise InputError("tools is given in chat_template_kwargs too; omit it there")
            if not self.conventions.shows_tools:
                raise InputError("the model's chat template ignores tools; use a model that was tuned for them")
            variables = {**variables, "tools": list(tools)}
        opens_turn = not continued if add_generation_prompt is None else add_generation_prompt
        messages = adapted(messages, self.conventions)
        if images:
            images.sources = take_sources(messages)
        return Chat(messages, continued, opens_turn, variables, images)

    def render(self, chat: Chat) -> str:
        """transformers runs the template in Jinja's immutable sandbox."""
        try:
            text = self._apply(
                chat.messages,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.variables,
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(f"the model's chat template rejects these messages: {error}") from error
        return arguments.text("messages", text)

    def encode(self, chat: Chat, text: str) -> list[int]:
        """The ids of `text`, which `render` made of `chat`. They are transformers' unless a message spells markup."""
        ids = self._own_markup_only(chat, text)
        if chat.images and (marks := ids.count(chat.images.placeholder)) != len(chat.images.sources):
            raise InputError(
                f"the model's chat template shows {marks} images where messages holds {len(chat.images.sources)}; "
                "put images in the user's messages, and use a template that was made for them"
            )
        return ids

    def _plain_ids(self, text: str) -> list[int]:
        return list(self._pretrained.encode(text, add_special_tokens=False, verbose=False))

    def _own_markup_only(self, chat: Chat, text: str) -> list[int]:
        ids, images = self._plain_ids(text), chat.images if chat.images and chat.images.margin else None
        found = self._markers.find(text)
        all_found = self._markers.count(ids) <= self._markers.count(_tokens(found))
        if all_found and not found:
            return ids
        for masked, own in self._masked_renderings(chat):
            if all_found and _tokens(own) == _tokens(found):
                return self._plain_ids(_with_margins(text, found, images)[0]) if images else ids
            if _lines_up(text, masked, own):
                return self._markers.encode(*(_with_margins(text, own, images) if images else (text, own)))
        raise InputError(
            "the model's chat template acts on markup in these messages, which therefore cannot be kept as text; "
            "remove the spellings of control tokens from them"
        )

    def _masked_renderings(self, chat: Chat) -> Iterator[tuple[str, list[Marker]]]:
        """Each with its control tokens. Later ones show the template more of the words that it may look for."""
        if rendering := self._render_masked(chat, set(), set()):
            yield rendering
        in_replies = elsewhere = self._safe_words
        if not (rendering := self._render_masked(chat, in_replies, elsewhere)):
            return
        yield rendering
        # A spelling that adds no control token when it is shown is one that the template cuts out.
        own, given = _tokens(rendering[1]), repr(chat).lower()
        for word in (word for word in self._risky_words if word in given):
            for more_in_replies, more_elsewhere in (({word}, set()), (set(), {word})):
                shown = in_replies | more_in_replies, elsewhere | more_elsewhere
                if (rendering := self._render_masked(chat, *shown)) and _tokens(rendering[1]) == own:
                    in_replies, elsewhere = shown
                    yield rendering
        # The template may branch on a tag that it does not write in this chat. Each such tag is then the caller's.
        tags = {name: token for name, token in self._tags.items() if name.lower() in given and token not in own}
        if tags and (rendering := self._render_masked(chat, in_replies, elsewhere | tags.keys())):
            yield rendering[0], [marker for marker in rendering[1] if marker.token not in tags.values()]

    def _render_masked(self, chat: Chat, in_replies: set[str], elsewhere: set[str]) -> tuple[str, list[Marker]] | None:
        """None if the template refuses the blanks."""
        mask = functools.partial(Mask, values=self._safe_values)
        replies, others = mask(in_replies | self._reply_tags), mask(elsewhere)
        tools = mask(elsewhere, is_inert=self._is_inert)

        def masked(message: Mapping[str, Any]) -> dict[str, Any]:
            """Only a reply's content may hold tags. Its reasoning and its calls are text throughout."""
            fields = {name: tools.value(message[name]) for name in _CALL_FIELDS if name in message}
            if message["role"] == "assistant":
                fields["content"] = replies.value(message["content"])
            return others.message({**message, **dict.fromkeys(fields)}) | fields

        try:
            messages = told_apart([masked(message) for message in chat.messages], chat.messages)
            variables = {n: (tools if n == "tools" else others).value(value) for n, value in chat.variables.items()}
            text = self.render(replace(chat, messages=messages, variables=variables))
        except (InputError, RecursionError):
            return None
        return text, self._markers.find(text)
