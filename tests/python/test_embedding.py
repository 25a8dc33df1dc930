"""Model.embed gives sentence-transformers' vectors."""

import json
import random
import shutil
import warnings

import numpy as np
import pandas as pd
import peft
import pytest
import safetensors.torch
import torch
import transformers

import needs
from embedders import (
    END,
    LAST,
    LIMIT,
    MEAN,
    NORMALIZE,
    START,
    TEMPLATE,
    TEXTS,
    dense,
    pooling,
    save_model,
    save_modules,
    their_embedder,
    tokenizer,
    words,
    write,
)
from reference import TOLERANCE, error
from shardwise import loading
from shardwise.checkpoints.folder import ModelFolder
from shardwise.embedding.frames import Splitter
from shardwise.errors import (
    ArgumentError,
    CheckpointError,
    ConfigError,
    InputError,
    NonFiniteError,
    NotFoundError,
    UnsupportedError,
)

FLAGS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
PROMPTS = {"prompts": {"query": "query: w40 ", "other": "w41 w42 w43 "}, "default_prompt_name": "other"}
EVERYTHING = pooling(*FLAGS, include_prompt=False), dense(192, 20), NORMALIZE


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture
def folder(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


def assert_alike(ours, theirs, texts=TEXTS, **options):
    found = ours.embed(texts, truncation=True, **options)
    assert found.dtype == np.float32
    assert error(found, theirs.encode(texts, **options)) < TOLERANCE


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("case", ["bert", "distilbert", "roberta", "xlm-roberta", "qwen3", "gpt2"])
@torch.no_grad()
def test_each_pooling_of_transformers_states(load, tmp_path, case, tp, pp):
    """One text is longer than a step of the CPU, where the model's context allows."""
    theirs = save_model(tmp_path, case, config={"max_position_embeddings": 400}, model_max_length=400)
    ours = load(save_modules(tmp_path, pooling(*FLAGS)), tp=tp, pp=pp)
    texts, encode = [*TEXTS, words(300)], transformers.AutoTokenizer.from_pretrained(tmp_path)
    for found, text in zip(ours.embed(texts), texts, strict=True):
        states = theirs(torch.tensor([encode(text).input_ids])).last_hidden_state[0]
        weights, total = torch.arange(1.0, len(states) + 1), states.sum(0)
        means = total / len(states), total / len(states) ** 0.5, weights @ states / weights.sum()
        for ours_pooled, expected in zip(
            np.split(found, 6), (states[0], states.amax(0), *means, states[-1]), strict=True
        ):
            assert error(ours_pooled, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("modules", "settings"),
    [
        *(([pooling(flag, include_prompt=False)], PROMPTS) for flag in FLAGS),
        ([pooling()], PROMPTS),
        ([pooling(pooling_mode=["lasttoken", "max"]), NORMALIZE], {"truncate_dim": 40}),
        ([MEAN, dense(32, 9), dense(9, 7, "linear.Identity", bias=False), NORMALIZE], {}),
        ([MEAN, NORMALIZE, ("Dropout", {}), dense(32, 9, "activation.GELU", use_residual=True)], {}),
        ([MEAN, dense(32, 32, "activation.ReLU", use_residual=True), dense(32, 5, "activation.Sigmoid")], {}),
        ([MEAN], {"transformer": {"max_seq_length": 11, "do_lower_case": True}}),
        ([MEAN], {"transformer": {"max_seq_length": 40}}),
    ],
)
def test_each_setting_in_both_layouts(load, folder, tmp_path, modules, settings):
    theirs = their_embedder(save_modules(folder, *modules, **settings))
    assert_alike(load(folder), theirs)
    theirs.save(str(tmp_path / "current"), create_model_card=False)
    assert_alike(load(tmp_path / "current"), theirs)


def test_the_options_of_a_call(load, folder):
    theirs, ours = their_embedder(save_modules(folder, *EVERYTHING, **PROMPTS)), load(folder)
    assert_alike(ours, theirs, prompt="w50 w5")
    assert_alike(ours, theirs, prompt="")
    assert_alike(ours, theirs, prompt_name="query")
    assert_alike(ours, theirs, prompt_name="document")
    assert_alike(ours, theirs, truncate_dim=5)
    assert_alike(ours, theirs, truncate_dim=5, normalize_embeddings=True)
    assert_alike(ours, theirs, "w21 w22")


def test_an_encoder_without_modules_takes_the_mean_and_says_so(load, tmp_path, caplog):
    save_model(tmp_path, "roberta", "ForMaskedLM", truncation_side="left")
    assert_alike(load(tmp_path), their_embedder(tmp_path))
    assert "has no modules.json, so its embedding is the mean" in caplog.text


@pytest.mark.parametrize(("case", "task"), [("mistral", ""), ("qwen3", "ForCausalLM"), ("phi", "ForCausalLM")])
def test_a_decoder_embeds_and_holds_no_head(load, tmp_path, case, task):
    """An older folder's chat template is not for its embeddings."""
    untied = {"tie_word_embeddings": False}
    save_model(tmp_path / "lm", case, "ForCausalLM", untied)
    save_model(tmp_path / "model", case, task, untied, chat_template=TEMPLATE, padding_side="left")
    folder = save_modules(tmp_path / "model", LAST, NORMALIZE, **PROMPTS)
    ours = load(folder, speculate=True, prefix_cache=True)
    assert_alike(ours, their_embedder(folder), prompt_name="query")
    assert ours.memory()[0].weights <= load(tmp_path / "lm").memory()[0].weights - 131 * 32 * 4
    ours.save(tmp_path / "saved")
    assert np.array_equal(load(tmp_path / "saved").embed(TEXTS[:4]), ours.embed(TEXTS[:4]))


def test_a_decoder_that_embeds_through_its_chat_template(load, tmp_path):
    save_model(tmp_path / "lm", "qwen3", "ForCausalLM", chat_template=TEMPLATE)
    theirs = their_embedder(tmp_path / "lm", prompts={"query": "w40 w41"})
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    ours, texts = load(tmp_path / "model"), [text for text in TEXTS if "<" not in text]
    assert_alike(ours, theirs, texts)
    assert_alike(ours, theirs, texts, prompt_name="query")


@pytest.mark.parametrize("how", ["save", "shard"])
def test_a_pre_sharded_folder_embeds_alike(load, folder, tmp_path, how):
    save_modules(folder, *EVERYTHING, transformer={"max_seq_length": 11, "do_lower_case": True}, **PROMPTS)
    whole = load(folder, tp=2, reproducible=True)
    if how == "save":
        whole.save(tmp_path / "once")
    else:
        loading.shard(ModelFolder(folder), tmp_path / "once", 3, None)
    load(tmp_path / "once").save(tmp_path / "twice")
    found = load(tmp_path / "twice", pp=2, reproducible=True).embed(TEXTS, truncation=True)
    assert np.array_equal(found, whole.embed(TEXTS, truncation=True))


@pytest.mark.parametrize(("case", "task"), [("bert", ""), ("qwen3", "ForCausalLM")])
def test_quantised_weights_survive_a_save(load, tmp_path, case, task):
    save_model(tmp_path / "whole", case, task, {"tie_word_embeddings": False})
    folder = save_modules(tmp_path / "whole", MEAN)
    loading.shard(ModelFolder(folder), tmp_path / "shards", 2, None, "int8")
    found = load(folder, quantize="int8", reproducible=True).embed(TEXTS[:5])
    assert np.array_equal(load(tmp_path / "shards", reproducible=True).embed(TEXTS[:5]), found)
    assert 0 < error(found, load(folder).embed(TEXTS[:5])) < 0.05  # A step of int8 is 0.8% of a group's largest weight.


def test_an_adapter_that_sentence_transformers_saved(load, folder, tmp_path):
    theirs = their_embedder(save_modules(folder, LAST, NORMALIZE))
    theirs.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False))
    theirs.save(str(tmp_path / "adapter"), create_model_card=False)
    assert_alike(load(tmp_path / "adapter"), theirs)


def test_many_texts_keep_their_order_and_their_bits(load, folder):
    model = load(save_modules(folder, MEAN, dense(32, 20), NORMALIZE), reproducible=True)
    alone = np.stack([model.embed(words(count)) for count in range(7)])
    assert np.array_equal(model.embed(words(index % 7) for index in range(600)), np.tile(alone, (86, 1))[:600])
    assert model.embed([]).shape == (0, 20)


def test_ids_are_read_as_they_are_and_need_no_tokenizer(load, folder):
    model, ids = load(save_modules(folder, LAST)), tokenizer("bert")(TEXTS, verbose=False).input_ids
    assert np.array_equal(model.embed(ids, truncation=True), model.embed(TEXTS, truncation=True))
    for path in folder.glob("*token*"):
        path.unlink()
    assert np.array_equal(load(folder).embed(np.array([START, 21, END])), model.embed("w21"))
    with pytest.raises(InputError, match="needs a tokenizer"):
        load(folder).embed("w21")


def test_files_as_users_have_them(load, folder):
    """With byte-order marks, and a Dense module from before safetensors."""
    expected = load(save_modules(folder, *EVERYTHING, **PROMPTS)).embed(TEXTS[:4])
    for path in folder.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    torch.save(
        safetensors.torch.load_file(old := folder / "2_Dense/model.safetensors"), old.with_name("pytorch_model.bin")
    )
    old.unlink()
    assert np.array_equal(load(folder).embed(TEXTS[:4]), expected)


def test_a_long_text_is_cut_with_a_warning_or_as_asked(load, folder):
    model, texts = load(save_modules(folder, MEAN)), [words(LIMIT - 2), words(LIMIT - 1), words(LIMIT - 1) * 50_000]
    with pytest.warns(UserWarning, match=f"cut to the model's limit of {LIMIT} tokens") as caught:
        found = model.embed(texts)
    assert [warning.filename for warning in caught] == [__file__]
    assert error(found, found[[0, 0, 0]]) < TOLERANCE
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.embed(texts[0])
        model.embed(texts, truncation=True)
    with pytest.raises(InputError, match=rf"texts\[1\] passes the model's limit of {LIMIT} tokens"):
        model.embed(texts, truncation=False)


def test_robertas_limit_leaves_room_for_its_first_position(load, tmp_path):
    save_model(tmp_path, "roberta", config={"max_position_embeddings": 16})
    model = load(tmp_path)
    assert np.array_equal(model.embed(words(30), truncation=True), model.embed(words(12), truncation=False))


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_as_much_of_a_text_is_tokenised_as_is_read(side):
    pretrained, draws = tokenizer("bert", truncation_side=side), random.Random(0)
    texts = ["".join(f"w{draws.randint(20, 130)}{' ' * draws.randint(1, gap)}" for _ in range(3000)) for gap in (1, 90)]
    splitter = Splitter(pretrained)
    for text, part in zip(texts, splitter.parts(texts, LIMIT), strict=True):
        assert len(part.ids) < 400
        expected = pretrained(text, add_special_tokens=False, truncation=True).input_ids
        assert splitter.cut(part.ids, LIMIT) == expected


def test_bad_calls_are_refused_and_the_model_stays_usable(load, folder):
    model = load(save_modules(folder, MEAN, **PROMPTS))
    for kind, message, texts, options in [
        (ArgumentError, r"texts\[1\]=None is a NoneType", ["w21", None], {}),
        (ArgumentError, "give a list of texts", b"w21", {}),
        (ArgumentError, "give a list of texts", {"w21", "w22"}, {}),
        (ArgumentError, "give a list of texts", pd.DataFrame({"w23": ["w21", "w22"]}), {}),
        (InputError, r"texts\[0\] holds '\\ud800'", "\ud800", {}),
        (InputError, r"texts\[1\] has no tokens", [[5], []], {}),
        (InputError, r"texts\[1\] has an id outside the vocabulary", [[5], [131]], {}),
        (ArgumentError, "apply to text, and not to token ids", [5], {"prompt": "w21"}),
        (ArgumentError, "either prompt or prompt_name", "w21", {"prompt": "w21", "prompt_name": "query"}),
        (InputError, "'passage' is unknown; the model has query, document, other", "w21", {"prompt_name": "passage"}),
        (InputError, "truncate_dim=33 is out of range.*1 to 32", "w21", {"truncate_dim": 33}),
        (ArgumentError, "truncation='left' is a str", "w21", {"truncation": "left"}),
    ]:
        with pytest.raises(kind, match=message):
            model.embed(texts, **options)
    assert model.embed("w21").shape == (32,)


def test_a_model_does_one_task(load, folder, reference):
    model = load(folder)
    assert model.task == "embed"
    for call in (model.generate, model.stream, model.logits):
        with pytest.raises(UnsupportedError, match="made to embed; to generate, load a language model"):
            call("w21")
    with pytest.raises(UnsupportedError, match="to rerank, load a cross-encoder"):
        model.rerank("w21", ["w22"])
    with pytest.raises(UnsupportedError, match=r"made to generate; to embed, load .*modules\.json"):
        load(reference("gpt2")).embed([5])
    with pytest.raises(ConfigError, match="speculate='lookup' drafts tokens"):
        load(folder, speculate="lookup")


def test_states_that_overflow_are_an_error(load, tmp_path):
    model = save_model(tmp_path)
    model.embeddings.word_embeddings.weight.data[21] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(NonFiniteError, match="NaN or infinity"):
        load(tmp_path).embed("w21")


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        ([MEAN, ("LayerNorm", {})], {}, r"lists sentence_transformers\.models\.LayerNorm"),
        ([NORMALIZE], {}, "has Normalize where the modules before it give token_embeddings"),
        ([], {}, "ends in token_embeddings, and not in one vector"),
        ([pooling(pooling_mode="median")], {}, r"1_Pooling/config\.json has pooling_mode='median'; the modes are"),
        ([pooling(scale=2)], {}, "has scale=2; shardwise does not implement that"),
        ([pooling(include_prompt="no")], {}, "has include_prompt='no'; give true or false"),
        ([MEAN, dense(32, 4, "activation.Mish")], {}, "activation_function=.*Mish"),
        ([MEAN, dense(32, 4, module_input_name="token_embeddings")], {}, "module_input_name='token_embeddings'"),
        ([MEAN], {"model_type": "SparseEncoder"}, "model_type='SparseEncoder'"),
        ([MEAN], {"default_prompt_name": "passage"}, "default_prompt_name='passage'; name one of its prompts"),
        ([MEAN], {"transformer": {"transformer_task": "fill-mask"}}, "transformer_task='fill-mask'"),
        (
            [MEAN],
            {"transformer": {"processing_kwargs": {"text": {"max_length": 5}}}},
            "processing_kwargs in .* has text",
        ),
        ([MEAN], {"transformer": {"max_seq_length": 0}}, "max_seq_length=0; give 1 or more"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, tmp_path, modules, settings, message):
    save_modules(folder, *modules, **settings)
    with pytest.raises(ConfigError, match=message):
        loading.load(folder, device="cpu")
    with pytest.raises(ConfigError, match=message):
        loading.shard(ModelFolder(folder), tmp_path / "shards", 2, None)


def test_damaged_and_foreign_folders_are_refused(folder):
    def refuses(kind, message):
        with pytest.raises(kind, match=message):
            loading.load(folder, device="cpu")

    save_modules(folder, MEAN, dense(31, 4))
    refuses(CheckpointError, r"linear\.weight .* has shape \[4, 31\] where the model needs \[4, 32\]")
    shutil.rmtree(folder / "1_Pooling")
    refuses(NotFoundError, r"lacks 1_Pooling/config\.json")
    first, second, _ = json.loads((folder / "modules.json").read_text())
    write(folder / "modules.json", [first, second | {"path": "../other"}])
    refuses(CheckpointError, "outside the model's folder")
    write(folder / "modules.json", [first | {"path": "0_Transformer"}, second])
    refuses(ConfigError, "in 0_Transformer, .* save it again")
    write(folder / "modules.json", first)
    refuses(CheckpointError, "is no list of modules")
    (folder / "modules.json").unlink()
    transformers.MPNetConfig().save_pretrained(folder)
    refuses(ConfigError, "'mpnet' is not supported; its attention adds relative position biases")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_models(load, name):
    try:
        ours = load(name, tp=2)
    except NotFoundError as problem:
        needs.skip("hub", str(problem))
    texts = [
        "query: how tall is Mont Blanc?",
        "",
        "Ünïcode, 日本語 and [SEP] 🙂",
        "The sea is wide, and unfathomable. " * 200,
    ]
    assert_alike(ours, their_embedder(name), texts[:3])
    assert_alike(ours, their_embedder(name), texts[3:])
