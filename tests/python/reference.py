"""transformers as the reference, and the ways in which tests compare with it."""

import contextlib
import copy
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

import needs
import shardwise
from cases import SINCE_TRANSFORMERS_5, fields_of
from shardwise import _core, devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.classes import build_decoder
from shardwise.compat.filling import fill
from shardwise.families import describe
from shardwise.generation.adapters import adapter_number
from shardwise.loading import load_folder

# Of the largest logit. Reordered float32 sums differ by about 1e-6; a misplaced weight by 1e-2 or more.
TOLERANCE = 1e-4
TRAINED_BUFFERS = ("e_score_correction_bias", "expert_bias", "layer_scalar")

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # More would spin while other tests hold the cores.


def attention_of(config):
    """Up to transformers 5.17, Falcon's eager attention adds ALiBi twice."""
    return {"attn_implementation": "sdpa" if getattr(config, "alibi", False) else "eager"}


def require_type(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        needs.skip("transformers", f"transformers {transformers.__version__} has no {model_type}")


def require_transformers_5(fault):
    if transformers.__version__.startswith("4."):
        needs.skip("transformers", f"transformers {transformers.__version__} {fault}")


def config_of(case):
    model_type, fields = fields_of(case)
    require_type(model_type)
    if case in SINCE_TRANSFORMERS_5:
        require_transformers_5(f"lacks a setting of {case}")
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))


def randomised(model):
    """Biases, norms and the scale are far from transformers' initial values, which hide most faults."""
    generator = torch.Generator().manual_seed(0)
    deviation = 0.2 * (32 / model.config.get_text_config().hidden_size) ** 0.5
    trained = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(TRAINED_BUFFERS)]
    for name, tensor in (*model.named_parameters(), *trained):
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            tensor.data.normal_(0, 0.5, generator=generator)
        elif tensor.ndim >= 2:
            tensor.data.normal_(0, deviation, generator=generator)
        elif name.endswith("A_log"):  # Some heads forget at once, and some remember a whole prompt.
            tensor.data.uniform_(-5, 1, generator=generator)
        elif name.endswith("bias"):
            tensor.data.normal_(0, 0.2, generator=generator)
        else:
            tensor.data.uniform_(0.5, 1.5, generator=generator)
    for table in (buffer for name, buffer in model.named_buffers() if name.endswith("tid2eid")):
        table.copy_(torch.rand(len(table), model.config.n_routed_experts, generator=generator).topk(table.shape[1])[1])
    return model.eval()


def build_model(case, task="CausalLM"):
    config = config_of(case)
    return randomised(getattr(transformers, f"AutoModelFor{task}").from_config(config, **attention_of(config)))


class WideProducts(torch.overrides.TorchFunctionMode):
    """Takes 16-bit products in float32 and rounds once. PyTorch's own do the same, but slowly on most processors."""

    PRODUCTS = (torch.nn.functional.linear, torch.addmm, torch.matmul, torch.bmm, torch.Tensor.baddbmm)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function not in self.PRODUCTS:
            return function(*args, **kwargs)

        def wide(value):
            return value.float() if torch.is_tensor(value) else value

        return function(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()}).to(args[0].dtype)


@dataclass
class Reference:
    model: torch.nn.Module
    folder: Path

    @classmethod
    def of_case(cls, case, folder):
        return cls.saved(build_model(case), folder)

    @classmethod
    def saved(cls, model, folder):
        model.save_pretrained(folder)
        return cls(model, folder)

    def save_pickles(self, folder, files=1):
        """As transformers did before safetensors."""
        self.model.config.save_pretrained(folder)
        state = self.model.state_dict()
        if files == 1:
            torch.save(state, folder / "pytorch_model.bin")
            return
        homes = {name: f"pytorch_model-{index % files + 1:05}-of-{files:05}.bin" for index, name in enumerate(state)}
        for file in set(homes.values()):
            torch.save({name: tensor for name, tensor in state.items() if homes[name] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))

    def in_type(self, dtype, device):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder, dtype=getattr(torch, dtype), **attention_of(self.model.config)
        )
        return Reference(model.to(device).eval(), self.folder)

    def quantized(self, quantize, dtype="float32", device="cpu"):
        """transformers on the values that the quantised weights stand for."""
        model, (_, tensors) = (
            meta_model(self.model.config, getattr(torch, dtype)),
            quantized_tensors(self.folder, quantize),
        )
        fill(Anatomy(model), tensors, torch.device("cpu"), getattr(torch, dtype))
        return Reference(model.to(device), self.folder)

    def prompt(self, length, seed=0):
        """Random ids that start with the last of the vocabulary, which a cut is likeliest to lose."""
        vocabulary = self.model.config.get_text_config().vocab_size
        return [vocabulary - 1, *np.random.default_rng(seed).integers(vocabulary, size=length - 1).tolist()]

    def logits(self, ids):
        return self.logits_of_each([ids])[0]

    def logits_of_each(self, prompts):
        """Prompts of one length run together, so none is padded."""
        device, logits = self.model.device, {}
        is_slow = device.type == "cpu" and self.model.dtype != torch.float32
        with torch.no_grad(), WideProducts() if is_slow else contextlib.nullcontext():
            for length in set(map(len, prompts)):
                places = [place for place, prompt in enumerate(prompts) if len(prompt) == length]
                ids = torch.tensor([prompts[place] for place in places], device=device)
                logits.update(zip(places, self.model(ids).logits.float().cpu().numpy(), strict=True))
        return [logits[place] for place in range(len(prompts))]

    def batch(self, lengths, side="left", device="cpu"):
        """Padded prompts, as the keywords of a forward pass."""
        if self.model.config.model_type == "lfm2" and side == "left":
            require_transformers_5("lets left padding into LFM2's convolutions")
        ids = torch.zeros(len(lengths), max(lengths), dtype=torch.long)
        mask = torch.zeros_like(ids)
        for row, length in enumerate(lengths):
            place = slice(-length, None) if side == "left" else slice(length)
            ids[row, place], mask[row, place] = torch.tensor(self.prompt(length, seed=row)), 1
        return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}

    def generate(self, prompt, **options):
        ids = torch.tensor([prompt])
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
        return output[0, len(prompt) :].tolist()


def meta_model(config, dtype=torch.float32):
    with shardwise.OnDevice(dtype=dtype, device="meta"):
        return build_decoder(copy.deepcopy(config), **attention_of(config)).eval()


def save_word_tokenizer(folder, size=131):
    words = {word: index for index, word in enumerate(["<unk>", "DeepSpeed", "is", *(f"w{i}" for i in range(3, size))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(folder)


def quantized_tensors(folder, quantize):
    opened = ModelFolder(folder)
    family, spec = opened.describe(devices.parse_quantization(quantize))
    return spec, _core.prepare_sources(spec, opened.tensors(family, spec))


def values_of(source):
    """The float32 bytes of each canonical tensor of a folder, or of a spec and its tensors."""
    if isinstance(source, Path):
        folder = ModelFolder(source)
        family, spec = describe(folder.config())
        source = spec, folder.tensors(family, spec)
    spec, tensors = source
    values = {}
    for name, size in spec.required_tensors().items():
        tensors[name].read_rows(size[0], 0, rows := np.empty(size, np.float32))
        values[name] = rows.tobytes()
    return values


def error(actual, expected):
    actual, expected = (x.detach().float().cpu().numpy() if torch.is_tensor(x) else x for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def decode(model, prompts, steps, adapters=None):
    """Greedy tokens for a batch of prompts, each with the logits [steps, vocabulary] that they came from."""
    requests = [_core.RequestSpec() for _ in prompts]
    for request, prompt, adapter in zip(requests, prompts, adapters or [None] * len(prompts), strict=True):
        request.prompt, request.max_new_tokens, request.keep_logits = prompt, steps, True
        request.adapter = adapter_number(model._spec, adapter)
    results = [ticket.result() for ticket in model._engine.submit(requests)]
    return [(result.tokens, result.logits.reshape(steps, -1)) for result in results]


def fed_back(prompts, decoded):
    """Each prompt with the tokens that `decode` has run after it."""
    return [prompt + tokens[:-1] for prompt, (tokens, _) in zip(prompts, decoded, strict=True)]


def decode_error(model, reference, prompts, steps):
    """The worst error of any step of any prompt, against transformers."""
    decoded = decode(model, prompts, steps)
    assert all(tokens == logits.argmax(axis=1).tolist() for tokens, logits in decoded)
    expected = reference.logits_of_each(fed_back(prompts, decoded))
    return max(error(logits, theirs[-steps:]) for (_, logits), theirs in zip(decoded, expected, strict=True))


def assert_matches(model, reference, length=70, steps=8):
    """Checks every position of a prompt that crosses a page, and every step of a batch of unequal prompts."""
    prompt = reference.prompt(length)
    assert error(model.logits(prompt), reference.logits(prompt)) < TOLERANCE
    assert decode_error(model, reference, [prompt[: length - 10], prompt[:5], prompt[:1]], steps) < TOLERANCE


def load_with(
    reference,
    *,
    dtype=None,
    quantize=None,
    max_batched_tokens=0,
    even_cuts=False,
    speculate=None,
    drafts=0,
    lora=None,
    **options,
):
    """Loads with the engine's internal options. `drafts` fixes the length of every draft."""
    engine = devices.engine_options(**{"threads": 2, "timeout": 60, **options})
    engine.max_batched_tokens, engine.devices.even_cuts = max_batched_tokens, even_cuts
    engine.speculation.fixed_drafts = drafts
    return load_folder(ModelFolder(reference.folder), engine, dtype, quantize, speculate=speculate, lora=lora)
