"""What a caller may give as an image, and what is refused."""

import base64
import io
import struct
import tracemalloc
import zlib
from urllib.parse import quote

import numpy as np
import PIL.Image
import pytest

from cases import fields_of
from image_models import CONTEXT, IDS, SEEING, Seeing, bits, chat, decode_chats, file_of, photo, worst_error
from reference import TOLERANCE, save_word_tokenizer
from shardwise import _core
from shardwise.errors import ArgumentError, InputError, UnsupportedError
from shardwise.generation import batch
from shardwise.text import Tokenizer
from shardwise.text.media import ChatImages
from shardwise.vision import Reading
from shardwise.vision.cache import Cache, Seen
from shardwise.vision.kinds import Layout
from shardwise.vision.pictures import MAX_IMAGES

pytest_plugins = ["image_fixtures"]
pytestmark = pytest.mark.usefixtures("exact_convolutions")

PHOTO = photo(40, 24)
PNG = file_of(PHOTO)


def turned():
    tags = PIL.Image.Exif()
    tags[0x0112] = 6
    return file_of(PHOTO, "JPEG", exif=tags)


FILES = {
    "turned": turned(),
    "transparent": file_of(photo(40, 24, mode="RGBA")),
    "grey": file_of(photo(40, 24, mode="L"), "JPEG"),
    "palette": file_of(PHOTO.quantize(16), transparency=3),
    "webp": file_of(PHOTO, "WEBP"),
}


def ids_of(model, messages):
    with Reading(model._vision) as reading:
        return reading.chat(model._tokenizer, messages, limit=CONTEXT).ids


def claiming(width, height):
    """A small PNG whose header states this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize("kind", FILES)
def test_a_photo_gives_what_transformers_gives_as_a_file_and_as_an_object(load, seeing, tmp_path, kind):
    source, content = seeing("qwen3_vl"), FILES[kind]
    (path := tmp_path / "photo").write_bytes(content)
    by_name = [{"role": "user", "content": [{"type": "image", "image": str(path)}]}]
    model, chats = load(source, reproducible=True), [by_name, chat(PIL.Image.open(io.BytesIO(content)))]
    decoded = decode_chats(model, chats, 2)
    assert worst_error(source, chats, decoded) < TOLERANCE
    text = base64.b64encode(content).decode()
    parts = [
        {"type": "image", "image": content},
        {"type": "image", "path": path, "text": None},
        {"type": "image", "base64": text},
        {"type": "image", "base64": base64.urlsafe_b64encode(content).decode().rstrip("=")},
        {"type": "image", "url": f"data:image/png;base64,{quote(text, safe='')}"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
    ]
    others = decode_chats(model, [[{"role": "user", "content": [part]}] for part in parts], 2)
    assert bits(others) == bits(decoded[:1]) * len(parts)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl"])
def test_every_processor_takes_an_object_that_is_not_rgb(load, seeing, name):
    chats = [chat(photo(40, 24, mode=mode)) for mode in ("P", "RGBA", "L")]
    assert worst_error(seeing(name), chats, decode_chats(load(seeing(name)), chats, 1)) < TOLERANCE


def test_a_scan_in_16_bits_is_the_same_grey_as_in_8(load, seeing):
    grey = photo(40, 24, mode="L")
    deep = PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    one, other = bits(
        decode_chats(load(seeing("qwen3_vl"), reproducible=True), [chat(file_of(grey)), chat(file_of(deep))], 1)
    )
    assert one == other


def test_an_image_that_the_tower_cannot_take_is_the_callers_error(load, seeing, tower_runs):
    with pytest.raises(InputError, match="too small for this model"):
        load(seeing("mistral3")).generate(messages=chat(photo(4, 4)), max_new_tokens=1)
    with pytest.raises(InputError, match="is longer than the vision tower has positions for"):
        load(seeing("gemma4")).generate(messages=chat(photo(190, 1)), max_new_tokens=1)
    assert not tower_runs


def test_many_chats_are_checked_first_and_then_seen_in_waves(load, seeing, tower_runs, monkeypatch, tmp_path):
    model, options = load(seeing("qwen3_vl"), reproducible=True), {"max_new_tokens": 2}
    for seed in range(12):
        photo(16, 16, seed).save(tmp_path / f"{seed}.png")
    chats = [chat(tmp_path / f"{seed}.png") for seed in range(12)]
    with pytest.raises(InputError, match="is a damaged image"):
        model.generate(messages=[*chats, chat(PNG[:200])], **options)
    assert not tower_runs

    monkeypatch.setattr(batch, "_WAVE_BYTES", 2 * 16 * 3 * 48 * 4)  # Two images'.
    ahead, naming = [], batch.Batch.run

    def run(own, label, result):
        return naming(
            own, label, lambda index, outcomes: ahead.append(len(tower_runs) - index) or result(index, outcomes)
        )

    monkeypatch.setattr(batch.Batch, "run", run)
    found = model.generate(messages=chats, **options)
    assert (len(tower_runs), max(ahead)) == (12, 4)
    assert [each.token_ids for each in found] == [model.generate(messages=one, **options).token_ids for one in chats]


def test_a_chat_beyond_the_cache_keeps_the_images_that_are_there(load, seeing, tower_runs):
    model = load(seeing("qwen3_vl"))
    model._vision._cache = Cache(capacity=25 * 3 * 48 * 4)  # An image has 16 tokens.
    for runs in (2, 3, 4):
        model.generate(messages=chat(photo(16, 16), photo(16, 16, seed=1)), max_new_tokens=1)
        assert len(tower_runs) == runs


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_named_before_the_tower_runs_or_memory_is_taken(load, seeing, tower_runs, tmp_path):
    model = load(seeing("qwen3_vl"))
    model.generate(messages=chat(PNG), max_new_tokens=1)
    refusals = [
        (b"not an image", InputError, "is no image that shardwise reads"),
        (file_of(PHOTO, "TIFF"), InputError, "give JPEG, PNG, WebP"),
        (PNG[: len(PNG) // 2], InputError, "is a damaged image"),
        (PIL.Image.open(io.BytesIO(PNG[:200])), InputError, "is a damaged image"),
        (claiming(9000, 8000), InputError, "9000 x 8000 pixels; scale it down"),
        (claiming(60000, 60000), InputError, "too many pixels"),
        (PIL.Image.new("RGB", (0, 3)), InputError, "not empty"),
        (photo(900, 2), InputError, "rejects .* of 900 x 2 pixels"),
        (tmp_path, InputError, "which is no file"),
        (3, ArgumentError, "a PIL image, a path"),
        (None, InputError, "holds no image"),
    ]
    tracemalloc.start()
    try:
        for image, kind, words in refusals:
            with pytest.raises(kind, match=words) as caught:
                model.generate(messages=chat("See:", image))
            assert "messages[0].content[1]" in str(caught.value)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match="is the URL"):
        model.generate(messages=[{"role": "user", "content": [{"type": "image", "url": "http://127.0.0.1/a.png"}]}])
    with pytest.raises(InputError, match=f"{MAX_IMAGES + 1} images; send at most {MAX_IMAGES}"):
        model.generate(messages=chat(*[PNG] * (MAX_IMAGES + 1)))
    with pytest.raises(InputError, match="scale them down to at most 1073741824 in all"):
        model.generate(messages=chat(*(claiming(8000, 8000 + extra) for extra in range(17))))
    with pytest.raises(InputError, match=f"takes 144 tokens, and so the prompt more than {CONTEXT}"):
        model.generate(messages=chat("x" * (CONTEXT - 100), photo(48, 48)))
    assert len(tower_runs) == 1


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_a_typed_placeholder_stays_text(load, seeing, name):
    model, typed = load(seeing(name)), "<boi><soft><eoi>[IMG_END]"
    plain, spelled = (ids_of(model, chat(text, PHOTO, "\n" + text)) for text in ("x" * len(typed), typed))
    assert plain == seeing(name).inputs(chat("x" * len(typed), PHOTO, "\n" + "x" * len(typed)))["input_ids"][0].tolist()
    marks = [[(place, token) for place, token in enumerate(ids) if token in IDS.values()] for ids in (plain, spelled)]
    assert marks[0] == marks[1]
    assert model._tokenizer.decode(spelled).count(typed) == 2
    assert IDS["<soft>"] not in ids_of(model, chat(typed))


def test_results_images_follow_them_if_the_template_shows_none_there(seeing):
    call = {"role": "assistant", "tool_calls": [{"id": n, "function": {"name": "look"}} for n in "ab"]}
    results = [chat("Seen", image)[0] | {"role": "tool", "tool_call_id": n} for n, image in (("a", b"1"), ("b", b"2"))]
    pretrained = seeing("gemma4").processor.tokenizer

    def rendered(template):
        words = type(pretrained).from_pretrained(seeing("gemma4").folder, chat_template=None)
        words.chat_template, images = template, ChatImages(IDS["<soft>"], "")
        ids = Tokenizer(words).encode_chat([*chat("Look"), call, *results], images=images)
        assert [source.value for source in images.sources] == [b"1", b"2"]
        return words.decode(ids)

    assert rendered(pretrained.chat_template).count("tool\nSeen<soft><end>") == 2
    for_users = pretrained.chat_template.replace("part.type == 'image'", "part.type == 'image' and m.role == 'user'")
    assert "tool\nSeen<end><turn>user\n<soft><soft><end>" in rendered(for_users)
    with pytest.raises(InputError, match="shows 0 images where messages holds 2"):
        rendered(pretrained.chat_template.replace("<soft>", ""))


def test_what_cannot_be_seen_is_refused_by_name(load, seeing, wrapper, tmp_path):
    model = load(seeing("qwen3_vl"))
    for kind in ("video", "audio"):
        with pytest.raises(UnsupportedError, match=f"a part of type '{kind}'"):
            model.generate(messages=[{"role": "user", "content": [*chat(PHOTO)[0]["content"], {"type": kind}]}])
    with pytest.raises(UnsupportedError, match="only generate and stream take images"):
        model.score(chat(PHOTO), "A cat")
    with pytest.raises(UnsupportedError, match="images=False"):
        load(seeing("qwen3_vl"), images=False).generate(messages=chat(PHOTO))

    wrapper("llama4").model.save_pretrained(tmp_path)
    save_word_tokenizer(tmp_path)
    with pytest.raises(UnsupportedError, match="type 'image', and shardwise runs only the text of llama4 models"):
        load(tmp_path).generate(messages=chat(PHOTO))
    with pytest.raises(UnsupportedError, match="llama4"):
        load(tmp_path, images=True)


def test_gemma4_unified_refuses_an_image_beyond_its_window(load, tmp_path):
    model_type, case, changes, tower = SEEING["gemma4_unified"]
    text = fields_of(case)[1] | changes | {"sliding_window": 9}
    with pytest.raises(UnsupportedError, match="window of 9; lower max_soft_tokens"):
        load(Seeing.built(tmp_path, model_type, text, tower)).generate(messages=chat(PHOTO))


def test_the_cache_drops_the_least_recently_used_beyond_its_bytes():
    def seen(tokens):
        return Seen(Layout([], []), [_core.Image(b"", np.zeros((1, tokens, 16), np.float32))])

    cache = Cache(capacity=3 * 64)
    for key in "abc":
        cache.add(key, seen(1))
    cache.get("a")
    cache.add("d", seen(1))
    cache.add("e", seen(4))
    assert [key for key in "abcde" if cache.get(key)] == ["a", "c", "d"]
