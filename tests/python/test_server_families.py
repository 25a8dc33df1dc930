"""The server with other kinds of blocks than Llama's, and with images."""

import openai
import pytest

from reference import save_word_tokenizer
from servers import serving
from shardwise.errors import UnsupportedError

pytest_plugins = ["server_fixtures"]


@pytest.mark.parametrize("case", ["qwen3_5_moe", "nemotron_h", "lfm2", "deepseek_v3", "gemma4", "gpt_oss"])
def test_a_conversation_has_the_tokens_of_transformers(reference, tmp_path, case):
    source = reference(case)
    source.model.save_pretrained(tmp_path)
    save_word_tokenizer(tmp_path)
    words, history = ["<unk>", "DeepSpeed", "is", *(f"w{index}" for index in range(3, 131))], source.prompt(90)
    with serving(tmp_path, tp=2) as server:
        for _ in range(2):
            reply, expected = (
                server.complete(prompt=history, max_tokens=6, temperature=0),
                source.generate(history, max_new_tokens=6),
            )
            assert reply.choices[0].text.replace(" ", "") == "".join(words[token] for token in expected if token)
            history += [*expected, 5, 6]
        assert reply.usage.prompt_tokens_details.cached_tokens >= 64


def test_an_image_is_refused_by_name(server):
    url = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(openai.BadRequestError, match="image_url"):
        server.chat(messages=[{"role": "user", "content": [{"type": "text", "text": "Look"}, url]}])
    for part in (url, {"type": "image"}, {"image": "cat.png"}, {"type": "video"}):
        with pytest.raises(UnsupportedError, match=r"messages\[0\] has a part of type '(image|video)"):
            server.model.generate(messages=[{"role": "user", "content": [part]}])
