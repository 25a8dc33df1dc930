"""The server with other kinds of blocks than Llama's, with quantised checkpoints, and with images."""

import openai
import pytest

from publishers import publish, wide_model
from reference import save_word_tokenizer
from servers import serving
from shardwise.errors import UnsupportedError

pytest_plugins = ["server_fixtures"]


def assert_converses_like_transformers(folder, source):
    save_word_tokenizer(folder)
    words, history = ["<unk>", "DeepSpeed", "is", *(f"w{index}" for index in range(3, 131))], source.prompt(90)
    with serving(folder, tp=2) as server:
        for _ in range(2):
            reply, expected = (
                server.complete(prompt=history, max_tokens=6, temperature=0),
                source.generate(history, max_new_tokens=6),
            )
            assert reply.choices[0].text.replace(" ", "") == "".join(words[token] for token in expected if token)
            history += [*expected, 5, 6]
        assert reply.usage.prompt_tokens_details.cached_tokens >= 64


@pytest.mark.parametrize("case", ["qwen3_5_moe", "nemotron_h", "lfm2", "deepseek_v3", "gemma4", "gpt_oss"])
def test_a_conversation_has_the_tokens_of_transformers(reference, tmp_path, case):
    source = reference(case)
    source.model.save_pretrained(tmp_path)
    assert_converses_like_transformers(tmp_path, source)


@pytest.mark.parametrize(
    ("case", "form"), [("llama", "awq-32"), ("llama", "modelopt-mixed"), ("mixtral", "fp8-block"), ("gpt_oss", "mxfp4")]
)
def test_a_quantised_checkpoint_has_the_tokens_of_its_expanded_weights(tmp_path, case, form):
    source = publish(wide_model(case), form, tmp_path)
    assert_converses_like_transformers(source.folder, source)


def test_an_image_is_refused_by_name(server):
    url = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(openai.BadRequestError, match="holds an image, and shardwise runs only the text of llama"):
        server.chat(messages=[{"role": "user", "content": [{"type": "text", "text": "Look"}, url]}])
    for part in (url, {"type": "image"}, {"image": "cat.png"}, {"type": "video"}):
        with pytest.raises(UnsupportedError, match=r"messages\[0\] has a part of type '(image|video)"):
            server.model.generate(messages=[{"role": "user", "content": [part]}])
