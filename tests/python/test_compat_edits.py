"""Models that people have edited, before init_inference or after it."""

import copy
import sys

import accelerate.hooks
import peft
import pytest
import torch
import transformers

import shardwise
from cases import ENCODERS, FAMILIES, RECENT_SETTINGS, RECENT_SHAPES, SETTINGS, SHAPES
from edits import EDITS, last
from processes import run
from reference import TOLERANCE, build_model, error, meta_model
from shardwise.compat.equivalence.verdict import Equivalent, examine
from shardwise.compat.takeover import TakenOver

IDS = torch.arange(3, 130, 5)[None]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def llama(reference):
    return copy.deepcopy(reference("llama").model)


def logits(model):
    return model(IDS.to(model.device), use_cache=False).logits


def tokens(model):
    return model.generate(IDS.to(model.device), max_new_tokens=4).tolist()


def assert_kept(wrap, model, *, on_the_engine, **options):
    expected = logits(model)
    engine = wrap(model, **options)
    assert error(logits(engine), expected) < TOLERANCE
    assert isinstance(model, TakenOver) == on_the_engine
    return engine


@pytest.mark.parametrize("edit", EDITS)
def test_an_earlier_edit_counts(wrap, llama, monkeypatch, capsys, edit):
    stock = logits(llama)
    EDITS[edit](llama, monkeypatch)
    assert error(logits(llama), stock) > 10 * TOLERANCE
    assert_kept(wrap, llama, on_the_engine=False)
    said = capsys.readouterr().err
    assert said.count("\n") == 1
    assert "run whole by PyTorch on one rank, since " in said


LATER = EDITS | {
    "assigned values": lambda model, _: setattr(model.lm_head.weight, "data", torch.zeros(131, 32)),
    "config": lambda model, _: setattr(model.config, "num_hidden_layers", 1),
    "config object": lambda model, _: setattr(model, "config", type(model.config)()),
    "filtered loop": lambda model, _: [p.mul_(2) for p in model.parameters() if p.requires_grad and p.dim() > 1],
    "inserted layer": lambda model, _: model.model.layers.insert(0, last(model)),
    "loaded state": lambda model, _: last(model).load_state_dict({}, strict=False),
    "values in place": lambda model, _: last(model).mlp.up_proj.weight.data.add_(1),
    "values of a view": lambda model, _: model.model.norm.weight[:3].zero_(),
}


@pytest.mark.parametrize("edit", LATER)
def test_a_later_edit_is_refused(wrap, llama, monkeypatch, edit):
    expected, engine = logits(llama), wrap(llama, 1)
    try:
        LATER[edit](llama, monkeypatch)
    except shardwise.Error:
        assert error(logits(engine), expected) < TOLERANCE
    else:
        for use in (logits, tokens):
            with pytest.raises(shardwise.Error, match="after init_inference"):
                use(engine)


@pytest.mark.parametrize(
    "write",
    [lambda p: p.mul_(2), lambda p: p.data.mul_(2), lambda p: setattr(p, "data", -p), lambda p: p[5, 1].zero_()],
)
def test_a_write_through_an_earlier_reference_is_refused(wrap, llama, write):
    weight, expected, engine = llama.lm_head.weight, logits(llama), wrap(llama, 1)
    assert error(logits(engine), expected) < TOLERANCE
    write(weight)
    with pytest.raises(shardwise.Error, match=r"lm_head\.weight was changed"):
        logits(engine)


def test_the_first_compilation_in_a_process_is_no_edit(reference):
    script = (
        "import sys, shardwise, torch, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "engine = shardwise.init_inference(model, replace_with_kernel_inject=True)\n"
        "torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))\n"
        "print(engine(torch.tensor([[1, 2]])).logits.shape)"
    )
    result = run([sys.executable, "-c", script, reference("llama").folder], DS_ACCELERATOR="cpu")
    assert "[1, 2, 131]" in result.stdout, result.stderr


def test_patches_to_masks_and_to_the_cache_count(llama, monkeypatch):
    for holder, name in [(transformers.masking_utils, "causal_mask_function"), (transformers.DynamicCache, "update")]:
        with monkeypatch.context() as patch:
            patch.setattr(holder, name, lambda *given, plain=getattr(holder, name): plain(*given))  # noqa: B008
            assert f"{name} is patched" in examine(llama).reason


def test_rounded_frequencies_count_in_float32(wrap, llama):
    assert_kept(wrap, llama.bfloat16().float(), on_the_engine=False)


def test_harmless_changes_leave_the_engine_running(wrap, llama):
    expected, engine = tokens(llama), wrap(llama)
    llama.config.pad_token_id, llama.label, last(llama).label = 2, "mine", "last"
    llama.train().requires_grad_(False).tie_weights()
    assert len(llama.model.layers[:1]) == 1
    assert tokens(engine) == expected
    with pytest.raises(shardwise.Error, match=r"changing model\.lm_head"):
        engine.lm_head = torch.nn.Identity()


def test_later_code_around_the_engine_counts_in_generate(wrap, llama):
    theirs, engine = copy.deepcopy(llama), wrap(llama)
    plain = tokens(engine)
    for model in (theirs, llama):
        prepare = model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = lambda ids, *a, prepare=prepare, **k: prepare(ids // 2, *a, **k)
        model._validate_model_kwargs = lambda _: None
    assert tokens(engine) == tokens(theirs) != plain


def test_a_task_head_may_change_unless_it_is_tied(wrap):
    theirs = build_model("bert", "MaskedLM")
    engine = wrap(copy.deepcopy(theirs))
    for model in (theirs, engine.module):
        model.cls.predictions.transform.dense.weight.mul_(3)
    assert error(engine(IDS.to(engine.device)).logits, theirs(IDS).logits) < TOLERANCE
    engine.module.cls.predictions.decoder.weight.data.mul_(3)
    with pytest.raises(shardwise.Error, match="tied to the token table"):
        engine(IDS.to(engine.device))


def test_a_new_pooler_sees_transformers_states_at_the_padding(wrap):
    theirs = build_model("bert", "SequenceClassification")
    engine, mask = wrap(copy.deepcopy(theirs)), (IDS < 40).long()
    for model in (theirs, engine.module):
        model.bert.pooler.forward = lambda states: states.mean(1)
    assert error(engine(IDS.to(engine.device), mask.to(engine.device)).logits, theirs(IDS, mask).logits) < TOLERANCE


def test_dropout_is_never_left_out(wrap, reference, capsys):
    model = copy.deepcopy(reference("gpt2").model).train()
    engine = wrap(model)
    assert "call model.eval() first" in capsys.readouterr().err
    assert not torch.equal(logits(engine), logits(engine))

    engine = wrap(reference("gpt2")).train()
    with pytest.raises(shardwise.Error, match=r"call model\.eval\(\)"):
        logits(engine)
    assert error(logits(engine.eval()), logits(reference("gpt2").model)) < TOLERANCE


class WithValueHead(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value = torch.nn.Linear(config.hidden_size, 1)
        self.temperature = torch.nn.Parameter(torch.ones(()))

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs, output_hidden_states=True)
        output.logits = output.logits / self.temperature + self.value(output.hidden_states[-1])
        return output


class CallingItsHead(transformers.LlamaForCausalLM):
    def scores(self, states):
        return self.lm_head(states.tanh())

    def forward(self, input_ids, **kwargs):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.scores(self.model(input_ids)[0]))


def head_scores(model, states):
    return model.lm_head(states)


class CallingAFunction(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        return transformers.modeling_outputs.CausalLMOutput(logits=head_scores(self, self.model(input_ids)[0]))


class NamingItsBase(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return transformers.LlamaForCausalLM.forward(self, *args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "on_the_engine"),
    [(WithValueHead, True), (CallingItsHead, False), (CallingAFunction, False), (NamingItsBase, False)],
)
def test_a_subclass_takes_the_engine_if_it_only_adds(wrap, llama, kind, on_the_engine):
    model = kind(llama.config).eval()
    model.load_state_dict(llama.state_dict(), strict=False)
    assert_kept(wrap, model, on_the_engine=on_the_engine)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: model.train(),
        lambda model: model.set_attn_implementation("sdpa"),
        lambda model: model.resize_token_embeddings(140, mean_resizing=False),
        lambda model: model.gradient_checkpointing_enable(),
        lambda model: model(IDS, output_hidden_states=True),
        lambda model: model.register_forward_hook(lambda *_: None),
        lambda model: model.config.update({"pad_token_id": 4, "max_position_embeddings": 500}),
        lambda model: setattr(last(model), "__class__", type("Named", (type(last(model)),), {"name": "last"})),
        lambda model: setattr(last(model), "mlp", model.model.layers[0].mlp),
    ],
)
def test_what_changes_no_arithmetic_keeps_the_engine(wrap, llama, change):
    change(llama)
    theirs = copy.deepcopy(llama).float()
    theirs.model.rotary_emb = type(theirs.model.rotary_emb)(theirs.config)  # The engine's frequencies are not rounded.
    with torch.autocast("cpu", torch.bfloat16):
        engine = wrap(llama, 1, dtype=torch.float32)
    assert isinstance(llama, TakenOver)
    assert error(logits(engine), logits(theirs)) < TOLERANCE


def test_a_device_map_keeps_the_engine(wrap, llama):
    accelerate.hooks.attach_align_device_hook_on_blocks(llama, execution_device={"": "cpu", "model.layers.0": "cpu"})
    assert "forward" in vars(llama.model.layers[0])
    assert_kept(wrap, llama, on_the_engine=True)


@pytest.mark.parametrize("case", [*FAMILIES, *ENCODERS])
def test_the_real_sizes_of_every_family_take_the_engine(case):
    config = transformers.AutoConfig.for_model((FAMILIES | ENCODERS)[case][0])
    if case != "gpt_neo":  # It lists its layers.
        config.num_hidden_layers = 2
    with shardwise.OnDevice(torch.half):
        model = (transformers.AutoModel if case in ENCODERS else transformers.AutoModelForCausalLM).from_config(config)
    verdict = examine(model.eval())
    assert isinstance(verdict, Equivalent), verdict


@pytest.mark.parametrize("case", [*SETTINGS, *SHAPES, *RECENT_SETTINGS, *RECENT_SHAPES, "llama-dynamic_rope"])
def test_every_setting_takes_the_engine_after_a_long_pass(reference, case):
    model = copy.deepcopy(reference(case).model)
    model(torch.ones(1, 90, dtype=torch.long))
    verdict = examine(model)
    assert isinstance(verdict, Equivalent), verdict


def test_frequencies_from_a_patched_formula_count(reference, monkeypatch):
    formulas = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS
    plain, config = formulas["linear"], reference("llama-linear_rope").model.config

    def slower_at_the_end(*args, **kwargs):
        frequencies, gain = plain(*args, **kwargs)
        return torch.cat([frequencies[:-1], frequencies[-1:] * 0.999]), gain

    monkeypatch.setitem(formulas, "linear", slower_at_the_end)
    assert "inv_freq is computed in another way" in examine(meta_model(config)).reason


def test_a_config_that_the_engine_lacks_runs_in_pytorch(wrap, llama, capsys):
    llama.config.hidden_act = "mish"
    assert_kept(wrap, type(llama)(llama.config).eval(), on_the_engine=False)
    assert "hidden_act='mish'" in capsys.readouterr().err


def test_lora_counts_until_it_is_merged(wrap, llama):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    with pytest.raises(shardwise.Error, match="before init_inference"):
        peft.get_peft_model(wrap(copy.deepcopy(llama)).module, settings)
    adapted = peft.get_peft_model(llama, settings).eval()
    assert_kept(wrap, copy.deepcopy(adapted), on_the_engine=False)
    assert_kept(wrap, copy.deepcopy(llama), on_the_engine=False)
    assert_kept(wrap, adapted.merge_and_unload(), on_the_engine=True)


def test_images_reach_a_model_with_a_vision_tower(wrap, reference):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=copy.deepcopy(reference("gemma3_text").model.config),
        vision_config=vision | {"image_size": 4, "patch_size": 4},
        mm_tokens_per_image=1,
        image_token_index=8,
    )
    model, image = transformers.Gemma3ForConditionalGeneration(config).eval(), torch.ones(1, 3, 4, 4)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(generator=torch.Generator().manual_seed(0))
    expected = model(IDS, pixel_values=image).logits
    assert error(logits(model), expected) > 10 * TOLERANCE
    with pytest.warns(UserWarning, match="no kernels for gemma3"):
        engine = wrap(model, 1)
    assert error(engine(IDS.to(engine.device), pixel_values=image.to(engine.device)).logits, expected) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.int8},
        {"reproducible": True},
        {"save_mp_checkpoint_path": True},
        {"save_mp_checkpoint_path": True, "tp": 1, "replace_with_kernel_inject": False},
    ],
    ids=lambda options: "-".join(options),
)
def test_what_needs_the_engine_is_refused_for_an_edited_model(wrap, llama, tmp_path, options):
    EDITS["scale"](llama, None)
    expected = logits(llama)
    with pytest.raises(shardwise.Error, match=r"cannot run this one, since model\.layers\.1\.self_attn\.scaling"):
        wrap(llama, **options | {name: tmp_path for name in options if name.startswith("save")})
    assert torch.equal(logits(llama), expected)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_fills_an_edited_model(wrap, llama, tmp_path):
    model = meta_model(llama.config)
    for each in (llama, model):
        EDITS["activation"](each, None)
        EDITS["bias"](each, None)
    last(llama).self_attn.o_proj.bias.mul_(2)
    llama.save_pretrained(tmp_path)
    assert error(logits(wrap(model, checkpoint=tmp_path)), logits(llama)) < TOLERANCE
