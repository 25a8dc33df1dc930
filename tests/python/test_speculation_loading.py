"""`speculate`: what it accepts and refuses, and what the commands, the server and init_inference make of it."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import shardwise
from drafters import DEEP, HEADS, MTP_FAMILIES, Mtp, build_heads, build_variant
from processes import failure_of, reports, run_ranks
from publishers import FORMS, compress, in_layout, publish, require_library, save_tensors, wide_model
from reference import Reference, meta_model, save_word_tokenizer
from servers import only, save_tiny, serving
from shardwise import _core, devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.cli import app
from shardwise.errors import (
    ArgumentError,
    CheckpointError,
    ConfigError,
    NotFoundError,
    OutOfMemoryError,
    UnsupportedError,
)
from shardwise.speculation import Speculator, Target
from test_hub import TOKEN, hub  # noqa: F401 - a fixture
from test_plan import plan

PROMPT = [5, 9, 14, 3, 22, 7] * 4
LENGTH = {"max_new_tokens": 40, "min_new_tokens": 40}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return Reference.saved(build_variant("llama", **DEEP), tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def with_heads(tmp_path_factory):
    source = Mtp("qwen3_5", tmp_path_factory.mktemp("with_heads"))
    save_word_tokenizer(source.folder)
    return source


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def fixed_drafts(monkeypatch):
    """The engine would soon stop drafting, since no tiny drafter with random weights saves any time."""
    usual = devices.engine_options

    def engine_options(**given):
        options = usual(**given)
        options.speculation.fixed_drafts = 3
        return options

    monkeypatch.setattr(devices, "engine_options", engine_options)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_tensors({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder)


def drafter_of(model_folder, speculate, quantize=None):
    """The spec and the tensors that the engine would get."""
    folder, quantization = ModelFolder(model_folder), devices.parse_quantization(quantize)
    family, spec = folder.describe(quantization)
    options = devices.engine_options(device="cpu")
    speculator = Speculator(speculate, Target.of(folder, family, spec, quantization))
    tensors = speculator.finish(options, folder.tensors(family, spec))
    return options.speculation.drafter, tensors


def values(tensor, like):
    rows = torch.empty(len(like), like[0].numel())
    tensor.read_rows(len(like), 0, rows.numpy())
    return rows.reshape(like.shape)


def assert_drafts_and_keeps_tokens(folder, speculate, **options):
    results, options = [], {"device": "cpu", "dtype": "float32", "threads": 1, "reproducible": True, **options}
    for drafter in (None, speculate):
        with shardwise.load(folder, **options, speculate=drafter) as model:
            results.append(model.generate(PROMPT, **LENGTH))
    assert results[0].token_ids == results[1].token_ids
    assert results[0].drafted_tokens == 0 < results[1].drafted_tokens


def run(*arguments, **options):
    result = CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize("off", [{}, {"speculate": None}, {"speculate": False}])
def test_load_drafts_nothing_unless_asked(load, with_heads, off):
    model = load(with_heads, **off)
    result = model.generate(PROMPT, **LENGTH)
    assert (result.drafted_tokens, result.accepted_tokens) == (0, 0)
    assert "drafts" not in repr(model)


def test_a_completion_counts_drafts_and_a_stream_keeps_the_totals(load, deep):
    model = load(deep, speculate=deep.folder, reproducible=True)
    chunks, whole = list(model.stream(PROMPT, **LENGTH)), model.generate(PROMPT, **LENGTH)
    assert 0 < whole.accepted_tokens <= min(whole.drafted_tokens, 40)
    totals = [chunk.accepted_tokens for chunk in chunks]
    assert totals == sorted(totals)
    assert totals[-1] > 0
    assert whole == load(deep, reproducible=True).generate(PROMPT, **LENGTH)
    assert shardwise.Completion("", [], None, None, None).drafted_tokens == 0


@pytest.mark.parametrize("stop", [None, "ab", "bba", "\N{EURO SIGN}"])
def test_a_stream_has_the_same_text_and_logprobs_when_tokens_arrive_together(load, tiny, stop):
    options = {"do_sample": True, "seed": 3, "logprobs": True, "top_logprobs": 2, "max_new_tokens": 60}
    options |= {"stop_strings": stop, "sequence_bias": [[[int(token)], 9.0] for token in only("ab")["logit_bias"]]}
    expected = load(tiny, reproducible=True).generate("abab", **options)
    chunks = list(load(tiny, reproducible=True, speculate=tiny.folder).stream("abab", **options))
    assert "".join(chunk.text for chunk in chunks) == expected.text
    for name in ("token_ids", "logprobs", "top_logprobs"):
        assert [each for chunk in chunks for each in getattr(chunk, name)] == getattr(expected, name)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"speculate": 3}, ArgumentError, 'speculate=3 is a int; give "lookup"'),
        ({"speculate": {"method": "ngram"}}, ArgumentError, "is a dict"),
        ({"speculate": "ngram"}, ConfigError, 'names no drafter; use "lookup", "mtp"'),
        ({"speculate": "MTP"}, ConfigError, "names no drafter"),
        ({"speculate": ""}, ConfigError, "names no drafter"),
        ({"speculative_config": {}}, ArgumentError, "use speculate"),
        ({"assistant_model": "small"}, ArgumentError, "use speculate"),
        ({"speculate": "mtp"}, UnsupportedError, "no prediction heads of llama models"),
    ],
)
def test_a_value_that_names_no_drafter_is_refused(deep, options, kind, message):
    with pytest.raises(kind, match=message):
        shardwise.load(deep.folder, device="cpu", **options)


def test_generate_points_transformers_keywords_to_load(load, deep):
    with pytest.raises(ArgumentError, match="pass speculate to load"):
        load(deep).generate(PROMPT, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("name", HEADS)
def test_each_layout_gives_the_layers_and_tokens_that_were_trained(deep, tmp_path, name):
    heads = build_heads(name, deep, tmp_path)
    spec, tensors = drafter_of(deep.folder, tmp_path)
    assert spec.taps == heads.layer_ids
    assert (spec.token_ids or list(range(heads.vocabulary))) == heads.tokens.tolist()
    assert (spec.own_tokens, spec.own_head) == ("embed_tokens" in heads.weights, "lm_head" in heads.weights)
    assert (
        tensors.keys() == spec.required_tensors(ModelFolder(deep.folder).describe(_core.WeightFormat.dense)[1]).keys()
    )
    assert torch.equal(values(tensors["draft.fc.weight"], heads.weights["fc"]), heads.weights["fc"])
    if spec.kind == _core.DraftKind.BLOCK:
        assert (spec.block, spec.anchor_drafts) == (heads.block_size, heads.sample_from_anchor)
        assert (spec.mask_token, spec.causal_layers) == (heads.mask_token, heads.causal)
        assert [layer[0].window or None for layer in spec.model.layers] == heads.windows


def test_eagles_authors_publish_a_llama_in_a_pickle(deep, tmp_path):
    heads = build_heads("eagle3-midlayer", deep, tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    edit_config(tmp_path, architectures=["LlamaForCausalLM"], max_position_embeddings=16)
    spec, _ = drafter_of(deep.folder, tmp_path)
    assert (spec.taps, spec.token_ids) == ([2, 4, 5], heads.tokens.tolist())
    assert_drafts_and_keeps_tokens(deep.folder, tmp_path)


def test_deepspecs_eagle3_counts_outputs_and_has_qwen3s_layer(deep, tmp_path):
    heads = build_heads("eagle3-two_qwen3_layers", deep, tmp_path, layers=1, layer_ids=[1, 2, 4, 6, 7], own_table=True)
    own = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 3, 5, 6], "num_target_layers": 8}
    own |= {"ttt_length": 7, "step_loss_decay": 0.8, "draft_num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(heads.layer_config("qwen3") | own))
    spec, _ = drafter_of(deep.folder, tmp_path)
    assert (spec.kind, spec.taps) == (_core.DraftKind.EAGLE, heads.layer_ids)
    assert spec.model.layers[0][0].head_norms


def test_copies_of_the_token_table_and_the_head_are_held_once(load, deep, tmp_path):
    heads = build_heads("dspark-deepspec", deep, tmp_path)
    apart = load(deep, speculate=tmp_path).memory()[0].weights
    table, head = (each.weight.detach() for each in (deep.model.model.embed_tokens, deep.model.lm_head))
    edit_tensors(tmp_path, {"embed_tokens.weight": table.bfloat16(), "lm_head.weight": head})
    assert apart - load(deep, speculate=tmp_path).memory()[0].weights >= table.nbytes + head.nbytes

    edit_tensors(tmp_path, {"embed_tokens.weight": table.index_fill(0, torch.tensor(heads.mask_token), 1)})
    spec, _ = drafter_of(deep.folder, tmp_path)
    assert (spec.own_tokens, spec.own_head) == (True, False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle3-midlayer", {"hidden_size": 64}, "hidden_size=64, and the model has 48"),
        ("eagle3-midlayer", {"target_hidden_size": 64}, "target_hidden_size=64"),
        ("eagle3-midlayer", {"vocab_size": 7}, "vocab_size=7, and the model has"),
        ("eagle3-midlayer", {"draft_vocab_size": 9999}, "draft_vocab_size=9999"),
        ("eagle3-midlayer", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 8]}}, r"\[1, 8\], and the model"),
        ("eagle3-midlayer", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=False"),
        ("eagle3-midlayer", {"eagle_config": "yes"}, "eagle_config='yes'"),
        ("eagle3-midlayer", {"enable_moe": True}, "its config has enable_moe=True"),
        ("eagle3-midlayer", {"architectures": ["LlamaForCausalLMEagle4"]}, "LlamaForCausalLMEagle4"),
        ("eagle3-midlayer", {"architectures": None, "medusa_num_heads": 3}, "medusa_num_heads=3"),
        ("eagle3-fc_norm", {"norm_before_fc": True}, "contradicts norm_before_fc"),
        ("eagle3-fc_norm", {"norm_output": "no"}, "norm_output='no'"),
        ("eagle3-fc_norm", {"speculators_model_type": "peagle"}, "speculators_model_type='peagle'"),
        ("dflash-z_lab", {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ("dflash-z_lab", {"num_target_layers": 36}, "num_target_layers=36, and the model has 8"),
        ("dflash-z_lab", {"dflash_config": {"mask_token_id": 1}}, "target_layer_ids=None"),
        ("dflash-z_lab", {"conv_kernel_size": 2}, "conv_kernel_size=2"),
        ("dflash-z_lab", {"block_size": 1}, "block of 1"),
        ("dspark-deepspec", {"mask_token_id": 10**12}, "mask_token_id=1000000000000"),
        ("dspark-deepspec", {"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ("dspark-deepspec", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
    ],
)
def test_heads_whose_config_does_not_fit_are_refused_without_any_weights(deep, tmp_path, name, changes, message):
    drafter = edit_config(build_heads(name, deep, tmp_path / "heads").folder, **changes)
    (drafter / "model.safetensors").unlink()
    shutil.copy(deep.folder / "config.json", tmp_path)
    with pytest.raises((ConfigError, UnsupportedError), match=f"speculate='{drafter}' cannot draft for .*{message}"):
        shardwise.load(tmp_path, device="cpu", speculate=drafter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"midlayer.hidden_norm.weight": None}, "no tensor layers.0.hidden_norm.weight"),
        ({"d2t": None}, "no tensor d2t"),
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
        ({"fc.weight": torch.zeros(48, 96)}, r"fc.weight .* \[48, 96\] where the config needs \[48, 144\]"),
        ({"d2t": torch.full([50], 500)}, "maps row 0 to token 500"),
        ({"d2t": torch.zeros(50)}, "50 whole numbers"),
        ({"fc.bias": torch.zeros(48)}, "fc.bias .* would not apply it"),
    ],
)
def test_faulty_tensors_of_heads_are_refused_before_the_models_are_read(deep, tmp_path, changes, message):
    drafter = build_heads("eagle3-midlayer", deep, tmp_path / "heads").folder
    edit_tensors(drafter, changes)
    shutil.copy(deep.folder / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match=f"speculate='{drafter}' cannot draft for .*{message}"):
        shardwise.load(tmp_path, device="cpu", speculate=drafter)


def test_a_later_layer_of_eagle_takes_its_usual_norm_and_the_first_never_does(deep, tmp_path):
    heads = build_heads("eagle3-two_qwen3_layers", deep, tmp_path)
    norm = heads.weights["layers.1.input_layernorm"]
    assert torch.equal(values(drafter_of(deep.folder, tmp_path)[1]["draft.layers.1.attention_norm.weight"], norm), norm)
    edit_tensors(tmp_path, {"layers.0.hidden_norm.weight": None})
    with pytest.raises(CheckpointError, match=r"no tensor layers\.0\.hidden_norm\.weight"):
        drafter_of(deep.folder, tmp_path)


def test_eagle_1_and_an_encoder_are_no_smaller_models(deep, reference, tmp_path):
    edit_tensors(shutil.copytree(deep.folder, tmp_path / "eagle"), {"fc.weight": torch.zeros(48, 96)})
    with pytest.raises(UnsupportedError, match="EAGLE-1 or EAGLE-2"):
        drafter_of(deep.folder, tmp_path / "eagle")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(UnsupportedError, match="is an encoder"):
        drafter_of(deep.folder, tmp_path / "bert")
    with pytest.raises(NotFoundError, match=r"cannot draft for .* has no config\.json"):
        drafter_of(deep.folder, tmp_path)


@pytest.mark.parametrize(("case", "rows"), [("gpt2", 160), ("qwen3_5", 131), ("mixtral", 120)])
def test_a_smaller_model_may_be_of_any_family_and_padding(deep, tmp_path, case, rows):
    model = shutil.copytree(deep.folder, tmp_path / "model")
    drafter = Reference.saved(build_variant(case, vocab_size=rows), tmp_path / "drafter").folder
    for folder in (model, drafter):
        save_word_tokenizer(folder, 120)
    assert_drafts_and_keeps_tokens(model, drafter)


def test_a_smaller_model_needs_the_same_tokens_but_for_added_ones(deep, tmp_path):
    model, drafter = (shutil.copytree(deep.folder, tmp_path / name) for name in ("model", "drafter"))
    save_word_tokenizer(model, 120)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(drafter)
    assert drafter_of(model, drafter)[0].kind == _core.DraftKind.MODEL
    path = drafter / "tokenizer.json"
    path.write_text(path.read_text().replace('"w17"', '"other"'))
    with pytest.raises(ConfigError, match="token 17 is 'other' in its tokenizer and 'w17' in the model's"):
        drafter_of(model, drafter)
    with pytest.raises(ConfigError, match="vocab_size=50000, and the model has"):
        drafter_of(deep.folder, edit_config(drafter, vocab_size=50_000))


def test_quantize_applies_to_a_drafter_unless_it_came_quantised(deep, tmp_path):
    heads = build_heads("dflash-z_lab", deep, tmp_path / "heads").folder
    for drafter in (heads, deep.folder):
        assert drafter_of(deep.folder, drafter, "int4")[0].model.quantization == _core.WeightFormat.int4
    assert_drafts_and_keeps_tokens(deep.folder, heads, quantize="int8")
    published = publish(wide_model("llama"), "fp8-block", tmp_path).folder
    assert drafter_of(deep.folder, published, "int4")[0].model.quantization == _core.WeightFormat.fp8
    assert_drafts_and_keeps_tokens(deep.folder, published, quantize="int4")


def quantise_in_place(folder, is_chosen, scratch):
    """To fp8, with a scale for each matrix. Returns the values that the codes stand for, by module."""
    require_library()
    tensors, form = load_file(folder / "model.safetensors"), FORMS["modelopt-fp8"]
    chosen = {name.removesuffix(".weight"): t for name, t in tensors.items() if t.ndim == 2 and is_chosen(name)}
    scratch.mkdir()
    (scratch / "config.json").write_text("{}")
    parts, expanded = compress(chosen, form, scratch)
    edit_tensors(folder, {f"{name}.{n}": t for name, own in parts.items() for n, t in in_layout(own, form).items()})
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    return expanded


def test_quantised_heads_keep_their_codes_and_decode_their_join(deep, tmp_path):
    heads = build_heads("dspark-speculators", deep, tmp_path / "heads").folder
    expanded = quantise_in_place(heads, lambda name: name.startswith(("layers.", "fc.")), tmp_path / "scratch")
    spec, tensors = drafter_of(deep.folder, heads)
    assert spec.model.formats["layers.1.down"].codes == _core.WeightFormat.fp8
    torch.testing.assert_close(values(tensors["draft.fc.weight"], expanded["fc"]), expanded["fc"].float())
    assert_drafts_and_keeps_tokens(deep.folder, heads)


@pytest.mark.parametrize("case", [*MTP_FAMILIES, "qwen3_next"])
def test_prediction_heads_are_found_in_each_family(tmp_path, case):
    source = Mtp(case, tmp_path)
    spec, tensors = drafter_of(tmp_path, "mtp")
    assert (spec.own_tokens, spec.own_head, spec.taps) == (False, False, [len(source.target.model.model.layers)])
    for name, expected in {"fc": source.join, "token_norm": source.token_norm, "state_norm": source.state_norm}.items():
        assert torch.equal(values(tensors[f"draft.{name}.weight"], expected), expected)
    assert_drafts_and_keeps_tokens(tmp_path, "mtp")


def test_prediction_heads_are_found_beside_a_vision_tower(with_heads, tmp_path):
    text = json.loads((with_heads.folder / "config.json").read_text())
    wrapper = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    tensors = load_file(with_heads.folder / "model.safetensors")
    inside = {name.removeprefix("model.").removeprefix("language_model."): t for name, t in tensors.items()}
    outside = ("mtp.", "lm_head.")
    save_tensors({"model.language_model." * (not n.startswith(outside)) + n: t for n, t in inside.items()}, tmp_path)
    assert_drafts_and_keeps_tokens(tmp_path, "mtp")


@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_5_moe"])
@pytest.mark.parametrize("quantises_heads", [False, True])
def test_prediction_heads_of_a_quantised_checkpoint_have_their_own_formats(tmp_path, case, quantises_heads):
    source = Mtp(case, tmp_path / "model")
    heads = ("mtp.", f"model.layers.{source.target.model.config.num_hidden_layers}.")

    def is_chosen(name):
        return "_proj" in name and "linear_attn" not in name and (quantises_heads or not name.startswith(heads))

    quantise_in_place(source.folder, is_chosen, tmp_path / "scratch")
    assert ("layers.0.experts.down" in drafter_of(source.folder, "mtp")[0].model.formats) == quantises_heads
    assert_drafts_and_keeps_tokens(source.folder, "mtp")


def test_a_checkpoint_without_prediction_heads_says_so(load, with_heads, reference, tmp_path):
    with pytest.raises(ConfigError, match=r"none of its tensors is named mtp\.\*"):
        load(reference("qwen3_5"), speculate="mtp")
    load(with_heads, speculate="mtp").save(tmp_path / "saved")
    with pytest.raises(ConfigError, match="pre-sharded folder, which keeps no prediction heads"):
        load(tmp_path / "saved", speculate="mtp")
    assert "drafts from lookup" in repr(load(tmp_path / "saved", speculate=True))


def test_true_takes_the_heads_only_if_they_work_and_fit(load, with_heads, tmp_path, monkeypatch):
    assert "drafts from its prediction heads" in repr(load(with_heads, speculate=True))
    edit_tensors(shutil.copytree(with_heads.folder, tmp_path / "broken"), {"mtp.fc.weight": None})
    assert "drafts from lookup" in repr(load(tmp_path / "broken", speculate=True))
    with pytest.raises(CheckpointError, match=r"no tensor mtp\.fc\.weight"):
        load(tmp_path / "broken", speculate="mtp")

    def require_fit(spec, options, refuses_lookup=False):
        if options.speculation.drafter or (refuses_lookup and options.speculation.lookup):
            raise OutOfMemoryError("too large")

    monkeypatch.setattr(_core, "require_fit", require_fit)
    assert "drafts from lookup" in repr(load(with_heads, speculate=True))
    monkeypatch.setattr(_core, "require_fit", lambda *arguments: require_fit(*arguments, refuses_lookup=True))
    assert "drafts" not in repr(load(with_heads, speculate=True))


def test_true_never_fails_under_a_cap_that_the_model_alone_meets(with_heads):
    choices = []
    for cap in (round(2 ** (half / 2)) for half in range(28, 42)):
        options = {"device": "cpu", "threads": 1, "kv_cache_bytes": cap}
        if failure_of(lambda options=options: shardwise.load(with_heads.folder, **options).close()) == "no error":
            with shardwise.load(with_heads.folder, speculate=True, **options) as model:
                assert len(model.generate(PROMPT, max_new_tokens=9, min_new_tokens=9).token_ids) == 9
                choices.append("prediction heads" in repr(model))
    assert choices == sorted(choices)
    assert set(choices) == {False, True}


def test_the_processes_of_a_job_make_one_choice(with_heads, tmp_path):
    lacking = shutil.copytree(with_heads.folder, tmp_path / "lacking")
    edit_tensors(lacking, {"mtp.fc.weight": None})
    (tmp_path / "choose.py").write_text(
        "import os, sys, shardwise\n"
        "from processes import report\n"
        "for name, folder in [('alike', sys.argv[1]), ('unlike', sys.argv[1 + int(os.environ['RANK'])])]:\n"
        "    with shardwise.load(folder, device='cpu', threads=1, timeout=60, speculate=True) as model:\n"
        "        model.generate([1, 2, 1, 2], max_new_tokens=8)\n"
        "        report(**{name: repr(model).rpartition('drafts from ')[2]})\n"
    )
    output, _ = run_ranks("cpu", 2, tmp_path / "choose.py", with_heads.folder, lacking)
    assert reports(output) == [{"alike": "its prediction heads>", "unlike": "lookup>"}] * 2


def test_a_drafter_on_the_hub_takes_the_token_and_not_the_subfolder(load, deep, hub):  # noqa: F811
    shutil.copytree(deep.folder, hub.root / "model" / "inner")
    build_heads("dflash-z_lab", deep, hub.root / "heads")
    edit_config(shutil.copytree(hub.root / "heads", hub.root / "wide"), hidden_size=64)
    with pytest.raises(ConfigError, match="speculate='org/wide' cannot draft for org/model/inner"):
        load("org/model", subfolder="inner", token=TOKEN, speculate="org/wide")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert "drafts from org/heads" in repr(load("org/model", subfolder="inner", token=TOKEN, speculate="org/heads"))


def test_an_index_shows_that_heads_are_missing_before_any_download(load, reference, hub):  # noqa: F811
    reference("qwen3_5").model.save_pretrained(hub.root / "model", max_shard_size="40KB")
    with pytest.raises(ConfigError, match="has no prediction heads"):
        load("org/model", token=TOKEN, speculate="mtp")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_the_commands_speculate_unless_told_not_to(tiny, with_heads):
    command = ["generate", tiny.folder, "abababab", "--max-new-tokens", 40, "--min-new-tokens", 40, "--reproducible"]
    plain, usual, named = run(*command, "--no-speculate"), run(*command), run(*command, "--speculate", tiny.folder)
    assert plain.stdout == usual.stdout == named.stdout
    assert "drafts" not in plain.stderr
    assert "drafts from lookup" in usual.stderr
    assert named.stderr.endswith(" drafts accepted\n")
    assert "its prediction heads" in run("generate", with_heads.folder, "is", "--max-new-tokens", 4).stderr
    assert "drafts from lookup" in run("chat", tiny.folder, "--max-new-tokens", 4, input="hello\n").stderr


@pytest.mark.parametrize("command", [["generate", "model", "text"], ["chat", "model"], ["serve", "model"]])
def test_the_two_flags_contradict_each_other(command):
    with pytest.raises(ConfigError, match="--speculate contradicts --no-speculate"):
        run(*command, "--speculate", "lookup", "--no-speculate")


def test_a_plan_counts_the_drafter(load, deep, with_heads, tmp_path):
    heads = build_heads("eagle3-midlayer", deep, tmp_path).folder
    for folder, drafter in [(deep.folder, heads), (deep.folder, deep.folder), (with_heads.folder, "mtp")]:
        alone, both = (plan(folder, "--device", "cpu", *flags)["ranks"][0] for flags in ([], ["--speculate", drafter]))
        assert both["kv_cache"] > alone["kv_cache"]
        with shardwise.load(folder, device="cpu", speculate=drafter) as model:
            assert alone["weights"] < both["weights"] == model.memory()[0].weights


def test_the_server_counts_drafts_and_answers_as_without_them(tiny):
    request = {"prompt": "abab", "max_tokens": 80, "seed": 1, "logprobs": 2, "stop": ["bbbbbab"], **only("ab")}
    with serving(tiny.folder) as client:
        expected = client.complete(**request)
        assert client.metrics()["drafted_tokens_total"] == 0
    with serving(tiny.folder, speculate=tiny.folder) as client:
        whole, chunks = (
            client.complete(**request),
            [each.choices[0] for each in client.complete(**request, stream=True)],
        )
        metrics = client.wait_until_idle()
    assert (whole.choices, whole.usage) == (expected.choices, expected.usage)
    assert "".join(chunk.text for chunk in chunks) == expected.choices[0].text
    for name in ("tokens", "token_logprobs", "text_offset"):
        streamed = [each for chunk in chunks if chunk.logprobs for each in getattr(chunk.logprobs, name)]
        assert streamed == getattr(expected.choices[0].logprobs, name)
    assert 0 < metrics["accepted_tokens_total"] <= metrics["drafted_tokens_total"]


def assert_wrapped_model_drafts(engine, source):
    ids = torch.tensor([PROMPT])
    expected = source.model.generate(ids, do_sample=False, **LENGTH)
    assert engine.generate(ids.to(engine.module.device), do_sample=False, **LENGTH).tolist() == expected.tolist()
    assert engine._runner.engine.stats().drafted_tokens > 0


def test_init_inference_speculates_without_kernel_injection(wrap, deep):
    assert_wrapped_model_drafts(wrap(deep, tp=1, replace_with_kernel_inject=False, speculate=deep.folder), deep)


def test_init_inference_holds_a_live_table_once(wrap, deep, tmp_path):
    build_heads("dspark-deepspec", deep, tmp_path)
    apart = wrap(deep, tp=1, speculate=tmp_path).memory()[0].weights
    table = deep.model.model.embed_tokens.weight.detach()
    edit_tensors(tmp_path, {"embed_tokens.weight": table})
    engine = wrap(deep, tp=1, speculate=tmp_path)
    assert apart - engine.memory()[0].weights >= table.nbytes
    assert_wrapped_model_drafts(engine, deep)


def test_init_inference_reads_prediction_heads_from_the_models_files(wrap, with_heads):
    live = transformers.AutoModelForCausalLM.from_pretrained(with_heads.folder)
    assert_wrapped_model_drafts(wrap(live, speculate="mtp"), with_heads.target)
    empty = meta_model(with_heads.target.model.config)
    assert_wrapped_model_drafts(wrap(empty, speculate="mtp", checkpoint=with_heads.folder), with_heads.target)


def test_init_inference_refuses_what_it_cannot_honour_and_leaves_the_model_whole(wrap, deep, tmp_path):
    with pytest.raises(ConfigError, match=r"own files are not at hand; pass .* checkpoint="):
        wrap(build_variant("qwen3_5"), speculate="mtp")
    with pytest.raises(ConfigError, match="did you mean speculate"):
        wrap(deep, speculative_config={"method": "ngram"})
    with pytest.raises(UnsupportedError, match="for models that generate, and a LlamaModel does not"):
        wrap(build_variant("llama").model, speculate="lookup")

    model = build_variant("llama")
    with pytest.raises(ConfigError, match="cannot draft for"):
        wrap(model, speculate=build_heads("dflash-z_lab", deep, tmp_path).folder)
    assert all(parameter.numel() for parameter in model.parameters())
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    with pytest.raises(UnsupportedError, match="speculate is for models that the engine can run"):
        wrap(model, speculate="lookup")
