"""Tiny models that take images, with their processors, and transformers' results for a chat."""

import contextlib
import copy
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers

from reference import WideProducts, error, randomised, require_transformers_5, require_type
from shardwise import _core
from shardwise.vision import Reading

CONTEXT = 2048
_LETTERS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]  # Newlines merge, as Gemma's do.
_MARKUP = ["<end>", "<turn>", "<pad>", "<boi>", "<eoi>", "<soft>", "[IMG_BREAK]", "[IMG_END]", "<clip>", "<|video|>"]
_MARKUP += ["<sound>", "<boa>", "<eoa>"]
IDS = {name: len(_LETTERS) + index for index, name in enumerate(_MARKUP)}
UNWRITTEN = list(IDS.values())  # A random model would write these too, and transformers would take them for images.

_TEMPLATE = """
{%- for m in messages %}<turn>{{ m.role + '\n' }}
  {%- if m.content is string %}{{ m.content }}
  {%- else %}{% for part in m.content %}
    {%- if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}
  {%- endfor %}{% endif %}
  {%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>
{%- endfor %}{% if add_generation_prompt %}<turn>{{ 'assistant\n' }}{% endif %}"""

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
_QWEN = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 2, "out_hidden_size": 48}
_QWEN_2 = _QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}
_QWEN_3 = _QWEN | {"num_position_embeddings": 25}
_DEEP = _QWEN_3 | {"deepstack_visual_indexes": [0, 1]}
_GEMMA_4 = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128, "standardize": True}
_UNIFIED = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 70, "output_proj_dims": 16}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_ROTATED = {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [4, 3, 1]}}

# The model's type, its decoder's case with changes, and its tower's config.
SEEING = {
    "gemma3": ("gemma3", "gemma3_text", {}, _TOWER | {"image_size": 36, "vision_use_head": False}),
    "gemma4": ("gemma4", "gemma4", _BOTH_WAYS, _GEMMA_4),
    "gemma4-causal": ("gemma4", "gemma4", {}, _GEMMA_4 | {"standardize": False}),
    "gemma4-512": (
        "gemma4",
        "gemma4-experts",
        _BOTH_WAYS | {"head_dim": 256, "global_head_dim": 512, "enable_moe_block": False},
        _GEMMA_4,
    ),
    "gemma4_unified": ("gemma4_unified", "gemma4_unified", _BOTH_WAYS | {"sliding_window": 80}, _UNIFIED),
    "mistral3": ("mistral3", "ministral3", {}, _TOWER | {"image_size": 64, "head_dim": 8}),
    "qwen2_5_vl": ("qwen2_5_vl", "qwen2_5_vl", {}, _QWEN_2),
    "qwen3_5": ("qwen3_5", "qwen3_5", _ROTATED, _QWEN_3),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", {}, _QWEN_3),
    "qwen4": ("qwen4", "qwen4", _ROTATED | {"indexer_head_dim": 16}, _QWEN_3),
    "qwen4_exp": ("qwen4_exp", "qwen4_exp", {}, _QWEN_3),
    "qwen4_moe": ("qwen4_moe", "qwen4_moe", {}, _QWEN_3),
    "qwen3_vl": ("qwen3_vl", "qwen3_vl", {}, _DEEP),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen3_vl_moe", {}, _DEEP),
}


def tokenizer(image, **names):
    words = tokenizers.models.BPE({t: i for i, t in enumerate(_LETTERS)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")])
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_MARKUP)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        pad_token="<pad>",
        chat_template=_TEMPLATE.replace("IMAGE", image),
        extra_special_tokens={"image_token": "<soft>", **names},
    )


def _qwen_processor(model_type):
    words = tokenizer("<boi><soft><eoi>", video_token="<clip>")
    images = transformers.Qwen2VLImageProcessor(patch_size=2, min_pixels=16, max_pixels=48 * 48)
    if model_type == "qwen2_5_vl":
        return transformers.Qwen2_5_VLProcessor(images, words, transformers.Qwen2VLVideoProcessor())
    return transformers.Qwen3VLProcessor(images, words, transformers.Qwen3VLVideoProcessor())


def _gemma_4_processor(prefix):
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    sound, images, videos, whole = (
        getattr(transformers, prefix + part)
        for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
    )
    words = tokenizer("<soft>", audio_token="<sound>", **names)
    return whole(sound(), images(patch_size=2, max_soft_tokens=70), words, videos())


def _processor(model_type):
    """With the fields that the model's config needs for it."""
    soft, boi, eoi = IDS["<soft>"], IDS["<boi>"], IDS["<eoi>"]
    if model_type == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 36, "width": 36}, do_convert_rgb=None)
        processor = transformers.Gemma3Processor(
            images, tokenizer("<boi>", boi_token="<boi>", eoi_token="<eoi>"), image_seq_length=81
        )
        return processor, {
            "image_token_index": soft,
            "boi_token_index": boi,
            "eoi_token_index": eoi,
            "mm_tokens_per_image": 81,
        }
    if model_type.startswith("gemma4"):
        processor = _gemma_4_processor("Gemma4" if model_type == "gemma4" else "Gemma4Unified")
        return processor, {"image_token_id": soft, "boi_token_id": boi, "eoi_token_id": eoi}
    if model_type == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 48}, patch_size=2)
        options = {"patch_size": 2, "spatial_merge_size": 2, "image_token": "<soft>"}
        return transformers.PixtralProcessor(images, tokenizer("<soft>"), **options), {"image_token_index": soft}
    marks = {"image_token_id": soft, "video_token_id": IDS["<clip>"], "vision_start_token_id": boi}
    return _qwen_processor(model_type), marks


@dataclass
class Seeing:
    model: torch.nn.Module
    processor: object
    folder: Path

    @classmethod
    def built(cls, folder, model_type, text, tower):
        require_transformers_5("has older towers")
        require_type(model_type)
        processor, fields = _processor(model_type)
        processor.chat_template = processor.tokenizer.chat_template
        text = text | {"vocab_size": len(_LETTERS) + len(_MARKUP), "max_position_embeddings": CONTEXT}
        if "vocab_size_per_layer_input" in text:
            text["vocab_size_per_layer_input"] = text["vocab_size"]
        parts = copy.deepcopy({"text_config": text, "vision_config": tower})
        config = transformers.AutoConfig.for_model(model_type, **fields, **parts)
        model = randomised(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
        for name, buffer in model.named_buffers():
            if name.endswith(("std_bias", "std_scale")):
                buffer.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(name)))
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        return cls(model, processor, folder)

    def inputs(self, messages):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(self.processor.apply_chat_template(copy.deepcopy(messages), **options))

    def logits(self, messages, tokens):
        """Those that each of `tokens` was chosen from."""
        inputs, more = self.inputs(messages), torch.tensor([tokens[:-1]], dtype=torch.long)
        tails = {
            "input_ids": more,
            "attention_mask": more * 0 + 1,
            "token_type_ids": more * 0,
            "mm_token_type_ids": more * 0,
        }
        inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items() if name in inputs}
        with torch.no_grad(), WideProducts() if self.model.dtype != torch.float32 else contextlib.nullcontext():
            return self.model(**inputs).logits[0, -len(tokens) :].float().numpy()

    def generate(self, messages, steps):
        inputs = self.inputs(messages)
        output = self.model.generate(
            **inputs, max_new_tokens=steps, do_sample=False, suppress_tokens=UNWRITTEN, pad_token_id=0
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    def in_type(self, dtype):
        options = {"dtype": getattr(torch, dtype), "attn_implementation": "eager"}
        model = transformers.AutoModelForImageTextToText.from_pretrained(self.folder, **options)
        return Seeing(model.eval(), self.processor, self.folder)


def photo(width, height, seed=0, mode="RGB"):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 4), dtype=np.uint8)
    return PIL.Image.fromarray(noise).convert(mode)


def file_of(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def chat(*parts):
    """One turn of the user's. What is not text is an image."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def decode_chats(model, chats, steps):
    """As `reference.decode`. The chats run together."""
    requests = [_core.RequestSpec() for _ in chats]
    for request, messages in zip(requests, chats, strict=True):
        with Reading(model._vision) as reading:
            prompt = reading.chat(model._tokenizer, messages, limit=CONTEXT)
            reading.attach([request], prompt.images)
        request.prompt, request.max_new_tokens, request.keep_logits = prompt.ids, steps, True
        request.logit_bias = dict.fromkeys(UNWRITTEN, -100)
    results = [ticket.result() for ticket in model._engine.submit(requests)]
    return [(result.tokens, result.logits.reshape(steps, -1)) for result in results]


def worst_error(source, chats, decoded):
    return max(error(logits, source.logits(c, tokens)) for c, (tokens, logits) in zip(chats, decoded, strict=True))


def bits(decoded):
    return [(tokens, logits.tobytes()) for tokens, logits in decoded]
