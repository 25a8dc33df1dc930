"""init_inference with recurrent layers, buffers that are weights, and vision towers."""

import copy

import pytest
import torch

from reference import TOLERANCE, error, meta_model
from shardwise.compat.cache import CACHE
from shardwise.compat.takeover import TakenOver
from shardwise.errors import UnsupportedError
from towers import WRAPPED

IDS = torch.tensor([[130, 5, 9, 7, 11, 40]])
ON_THE_ENGINE = [name for name in WRAPPED if name != "gemma3"]

pytestmark = pytest.mark.usefixtures("no_gradients")


def on_engine(wrap, source, **options):
    engine = wrap(source, **options)
    assert isinstance(engine.module, TakenOver)
    return engine


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_a_wrapper_runs_its_text_on_the_engine(wrap, wrapper, passes, name):
    source, engine = wrapper(name), on_engine(wrap, wrapper(name))
    assert sum(parameter.numel() for parameter in engine.module.parameters()) == 0
    assert error(engine(IDS, mm_token_type_ids=torch.zeros_like(IDS)).logits, source.model(IDS).logits) < TOLERANCE
    for beams in (1, 2):
        passes.clear()
        options = {"max_new_tokens": 5, "num_beams": beams, "pad_token_id": 0}
        ours = engine.generate(**source.batch([5, 8], device=engine.device), **options)
        assert ours.tolist() == copy.deepcopy(source.model).generate(**source.batch([5, 8]), **options).tolist()
        assert bool(passes) == (beams > 1)  # Plain generation takes the engine's own loop.


def test_an_image_is_refused_by_name(wrap, wrapper):
    engine = on_engine(wrap, wrapper("qwen3_vl"))
    for call in (engine, engine.generate):
        with pytest.raises(
            UnsupportedError, match=r"pixel_values is not supported.*without replace_with_kernel_inject"
        ):
            call(IDS.to(engine.device), pixel_values=torch.ones(4, 24))
    with pytest.raises(UnsupportedError, match="mm_token_type_ids is not supported"):
        engine(IDS, mm_token_type_ids=torch.ones_like(IDS))
    with pytest.raises(UnsupportedError, match="position_ids differs between its axes"):
        engine(IDS, position_ids=torch.arange(18).view(3, 1, 6))


def test_a_wrapper_keeps_its_tower_without_kernel_injection(wrap, wrapper):
    engine = wrap(wrapper("qwen3_vl"), 1, replace_with_kernel_inject=False)
    assert engine.module.state_dict().keys() == wrapper("qwen3_vl").model.state_dict().keys()


@pytest.mark.parametrize("name", ["qwen3_5_moe", "llama4", "gemma4"])
def test_a_checkpoint_fills_a_wrapper_and_is_saved_again(wrap, load, wrapper, tmp_path, name):
    source = wrapper(name)
    expected = source.model(IDS).logits
    engine = on_engine(
        wrap, meta_model(source.model.config), checkpoint=source.folder, save_mp_checkpoint_path=tmp_path
    )
    assert error(engine(IDS).logits, expected) < TOLERANCE
    assert (
        error(on_engine(wrap, meta_model(source.model.config), checkpoint=tmp_path)(IDS).logits, expected) < TOLERANCE
    )
    assert error(load(tmp_path).logits(IDS[0].tolist()), expected[0]) < TOLERANCE


@pytest.mark.parametrize("options", [{}, {"tp": 1, "replace_with_kernel_inject": False}], ids=["engine", "cast"])
@pytest.mark.parametrize(
    "case", ["deepseek_v3", "gemma4-everything", "gpt_oss", "lfm2_moe", "nemotron_h", "qwen3_next"]
)
def test_weights_of_every_layout_are_saved_and_filled_in(wrap, reference, tmp_path, case, options):
    source = reference(case)
    wrap(source, save_mp_checkpoint_path=tmp_path, **options)
    engine = wrap(meta_model(source.model.config), checkpoint=tmp_path, **options)
    assert error(engine(IDS.to(engine.device)).logits, source.model(IDS).logits) < TOLERANCE
    if options:
        assert dict(engine.module.named_buffers()).keys() == dict(source.model.named_buffers()).keys()


def test_a_buffer_that_is_a_weight_is_sealed(wrap, reference):
    engine = on_engine(wrap, reference("deepseek_v3"))
    with pytest.raises(UnsupportedError, match="e_score_correction_bias"):
        engine.module.model.layers[1].mlp.gate.e_score_correction_bias.zero_()


@pytest.mark.parametrize("case", ["qwen3_5", "lfm2", "llama4"])
def test_what_a_recurrent_layer_or_a_chunk_cannot_do_is_refused(wrap, reference, case):
    engine = on_engine(wrap, reference(case))
    with pytest.raises(UnsupportedError, match="hides tokens in the middle of row 0"):
        engine(IDS, attention_mask=torch.tensor([[1, 1, 0, 1, 1, 1]]))
    with pytest.raises(UnsupportedError, match="4D attention_mask"):
        engine(IDS, attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool).tril())
    mask = torch.tensor([[1, 1, 1, 1, 0, 0]])
    with pytest.raises(UnsupportedError, match="set labels to -100 where attention_mask is 0"):
        engine(IDS, attention_mask=mask, labels=IDS)
    labels = IDS.masked_fill(mask == 0, -100)
    expected = reference(case).model(IDS, attention_mask=mask, labels=labels).loss
    assert error(engine(IDS, attention_mask=mask, labels=labels.to(engine.device)).loss, expected) < TOLERANCE


def test_a_recurrent_cache_is_copied_but_not_cropped(wrap, reference):
    source, engine = reference("nemotron_h"), on_engine(wrap, reference("nemotron_h"))
    cache = engine(IDS)[CACHE]
    for token in (3, 4):
        ours = engine(torch.tensor([[token]]), **{CACHE: copy.deepcopy(cache)}).logits[0, 0]
        assert error(ours, source.logits([*IDS[0].tolist(), token])[-1]) < TOLERANCE
    with pytest.raises(UnsupportedError, match="cannot be cropped"):
        cache.crop(-2)
    assert cache.get_seq_length() == 6


def test_a_recurrent_model_refuses_drafts_at_the_start(wrap, reference):
    engine = on_engine(wrap, reference("nemotron_h"))
    ids = IDS.to(engine.device)
    with pytest.raises(UnsupportedError, match="leave out assistant_model"):
        engine.generate(ids, max_new_tokens=2, prompt_lookup_num_tokens=3)
    with pytest.raises(UnsupportedError, match="leave out assistant_model"):
        on_engine(wrap, reference("llama")).generate(ids, max_new_tokens=3, assistant_model=engine.module)


def test_embeddings_stand_for_ids_only_where_they_can(wrap, reference, wrapper):
    for source in (reference("granite"), reference("qwen3_5")):
        embeddings = source.model.get_input_embeddings()(IDS)
        assert error(on_engine(wrap, source)(inputs_embeds=embeddings).logits, source.model(IDS).logits) < TOLERANCE
    for source in (reference("gemma4"), wrapper("muse_glimmer")):
        engine = on_engine(wrap, source)
        embeddings = engine.module.get_input_embeddings()(IDS)
        assert error(embeddings, source.model.get_input_embeddings()(IDS)) < TOLERANCE
        with pytest.raises(UnsupportedError, match=r"inputs_embeds is not supported.*give input_ids"):
            engine(inputs_embeds=embeddings)


@pytest.mark.parametrize("case", ["qwen3_5", "kimi_linear", "deepseek_v4"])
def test_packed_sequences_are_refused_where_state_would_leak_between_them(wrap, reference, case):
    ids, positions = torch.tensor([reference(case).prompt(16)]), torch.arange(8).repeat(1, 2)
    with pytest.raises(UnsupportedError, match="packed sequences are not supported"):
        wrap(reference(case))(ids, position_ids=positions, use_cache=False)


def test_pooled_keys_take_only_positions_that_count_the_tokens(wrap, reference):
    source = reference("deepseek_v4")
    engine, ids, positions = wrap(source), torch.tensor([source.prompt(16)]), torch.arange(16)[None]
    assert error(engine(ids, position_ids=positions).logits, source.model(ids).logits) < TOLERANCE
    with pytest.raises(UnsupportedError, match="position_ids must count"):
        engine(ids, position_ids=positions + 1)
