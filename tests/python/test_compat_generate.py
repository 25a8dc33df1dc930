"""A wrapped model's generate, on the engine's loop and on transformers'."""

import copy

import pytest
import torch
import transformers

import shardwise
from cases import FAMILIES, RECENT
from reference import TOLERANCE, error, save_word_tokenizer


def both(engine, reference, lengths, **options):
    options = {"max_new_tokens": 10, "pad_token_id": 0, **options}
    ours = engine.generate(**reference.batch(lengths, device=engine.device), **options)
    return ours, reference.model.generate(**reference.batch(lengths), **options)


# transformers counts left padding in Llama 4's temperature.
@pytest.mark.parametrize("case", [*FAMILIES, *(case for case in RECENT if case != "llama4"), "llama4-untuned"])
def test_left_padded_rows_equal_their_prompts_alone(wrap, reference, passes, case):
    ours, theirs = both(wrap(reference(case)), reference(case), [5, 8], max_new_tokens=8)
    assert ours.tolist() == theirs.tolist()
    assert ours[0, 8:].tolist() == reference(case).generate(reference(case).prompt(5), max_new_tokens=8)
    assert not passes


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"eos_token_id": list(range(40))},
        {"eos_token_id": list(range(100)), "min_new_tokens": 4},
        {"eos_token_id": [*range(100), 50256], "min_length": 13},
        {"max_new_tokens": None, "max_length": 12},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"do_sample": True, "top_k": 1, "temperature": 0.5, "num_return_sequences": 2},
        {"do_sample": True, "top_p": 1e-6, "min_p": 0.5},
    ],
    ids=str,
)
def test_ordinary_options_take_the_engines_loop(wrap, reference, passes, options):
    ours, theirs = both(wrap(reference("llama")), reference("llama"), [3, 8, 6], **options)
    assert ours.tolist() == theirs.tolist()
    assert not passes


class StopsAtNine(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] >= 9, device=input_ids.device)


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(90))},
        {"logits_processor": transformers.LogitsProcessorList([lambda ids, scores: -scores])},
        {"stopping_criteria": transformers.StoppingCriteriaList([StopsAtNine()])},
        {"num_beams": 2, "use_cache": False},
        {"num_beams": 4, "num_return_sequences": 2, "eos_token_id": list(range(20)), "max_new_tokens": 70},
    ],
    ids=lambda options: "-".join(options),
)
def test_other_options_take_transformers_loop(wrap, reference, passes, options):
    ours, theirs = both(wrap(reference("llama")), reference("llama"), [3, 7], **options)
    assert ours.tolist() == theirs.tolist()
    assert passes


@pytest.mark.parametrize(
    "case", [*FAMILIES, "qwen3_5", "nemotron_h", "lfm2", "gemma4", "deepseek_v3", "llama4-untuned"]
)
def test_beams_and_their_scores(wrap, reference, case):
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True, "return_dict_in_generate": True}
    ours, theirs = both(wrap(reference(case)), reference(case), [6, 4], **options)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert error(ours.sequences_scores, theirs.sequences_scores) < TOLERANCE
    assert error(torch.stack(ours.scores), torch.stack(theirs.scores)) < TOLERANCE


def test_lookahead_crops_the_cache(wrap, reference):
    engine, prompt = wrap(reference("gpt2")), [1, 2, 3, 4, 1, 2, 3, 4, 1, 2]
    limits = {"max_new_tokens": 30, "eos_token_id": 130}
    ours = engine.generate(torch.tensor([prompt], device=engine.device), prompt_lookup_num_tokens=3, **limits)
    assert ours[0, 10:].tolist() == reference("gpt2").generate(prompt, **limits)


def test_a_wrapped_model_assists_another(wrap, reference):
    engine, helper, prompt = wrap(reference("llama")), wrap(reference("llama-gelu")), [5, 6, 7]
    ours = engine.generate(
        torch.tensor([prompt], device=engine.device), assistant_model=helper.module, max_new_tokens=30
    )
    assert ours[0, 3:].tolist() == reference("llama").generate(prompt, max_new_tokens=30)


def test_a_conversation_keeps_its_cache(wrap, reference):
    engine, cache, ids = wrap(reference("llama")), transformers.DynamicCache(), []
    for turn in ([1, 2, 3], [9, 8]):
        expected = reference("llama").generate(ids + turn, max_new_tokens=5)
        prompt = torch.tensor([ids + turn], device=engine.device)
        ids = engine.generate(prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, max_new_tokens=5)[
            0
        ].tolist()
        assert ids[-5:] == expected
        assert cache.get_seq_length() == len(ids) - 1


def test_from_embeddings_and_with_a_streamer(wrap, reference):
    class Collector(list):
        put, end = list.append, list.copy

    engine, prompt, streamer = wrap(reference("gptj")), [4, 5, 6], Collector()
    embeddings = engine.get_input_embeddings()(torch.tensor([prompt]))
    ours = engine.generate(inputs_embeds=embeddings, max_new_tokens=6, streamer=streamer)[0].tolist()
    assert ours == [token.item() for token in streamer[1:]] == reference("gptj").generate(prompt, max_new_tokens=6)


def test_sampling_obeys_the_torch_seed(wrap, reference, passes):
    engine = wrap(reference("gpt2"))

    def sample(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return engine.generate(torch.ones(2, 3, dtype=torch.long, device=engine.device), do_sample=True).tolist()

    first, second = sample(1), sample()
    assert first[0] != first[1]
    assert sample(1) == first != second == sample()
    assert sample(2) != first
    assert not passes


def test_reaching_the_context_is_an_error(wrap, reference):
    engine = wrap(reference("gpt2"))
    inputs = reference("gpt2").batch([250], device=engine.device)
    with pytest.raises(shardwise.Error, match=r"context of 256 tokens.*max_new_tokens to 6 or less"):
        engine.generate(**inputs, max_new_tokens=20)
    assert engine.generate(**inputs, max_new_tokens=6).shape == (1, 256)


def test_a_subclass_and_hooks_see_every_step(wrap, reference):
    class Contrary(transformers.GPT2LMHeadModel):
        def forward(self, input_ids=None, attention_mask=None, **kwargs):
            output = super().forward(input_ids, attention_mask=attention_mask, **kwargs)
            output.logits = -output.logits
            return output

    theirs = Contrary.from_pretrained(reference("gpt2").folder)
    engine, ids = wrap(copy.deepcopy(theirs)), torch.tensor([[1, 2, 3]])
    assert (
        engine.generate(ids.to(engine.device), max_new_tokens=5).tolist()
        == theirs.generate(ids, max_new_tokens=5).tolist()
    )

    engine, seen = wrap(reference("gpt2")), []
    engine.module.register_forward_hook(lambda *_: seen.append(1))
    engine.generate(ids.to(engine.device), max_new_tokens=5)
    assert len(seen) == 5


@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 1, "replace_with_kernel_inject": False}], ids=["engine", "cast"])
def test_profiling_times_every_step(wrap, reference, passes, options):
    engine = wrap(reference("gpt2"), **options)
    inputs = reference("gpt2").batch([4, 6], device=engine.device)
    with pytest.raises(RuntimeError, match="call profile_model_time first"):
        engine.model_times()
    engine.profile_model_time()
    engine.generate(**inputs, max_new_tokens=7, pad_token_id=0)
    assert not passes
    engine(**inputs)
    times = engine.model_times()
    assert len(times) == 8
    assert min(times) > 0
    assert engine.model_times() == []


def test_pipelines(wrap, reference, tmp_path):
    save_word_tokenizer(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)

    def text(model):
        generator = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
        return generator("DeepSpeed is", do_sample=False, max_new_tokens=9)

    engine = wrap(reference("llama"))
    assert text(engine) == text(engine.module) == text(copy.deepcopy(reference("llama").model))
