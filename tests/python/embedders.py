"""Tiny random folders that embed or rerank, and sentence-transformers as their reference."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers

import needs
from reference import attention_of, config_of, randomised

LIMIT = 24  # Tokens of a tiny model's input.
START, PAD, END, TURN, YES, NO = 0, 1, 2, 4, 5, 6
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<|turn|>"]
_WORDS = [*_SPECIAL, "yes", "no", "query", "document", "user", "system", ":", "<", "|", ">", "0", "1", "2", "W30"]
_FRAMES = {  # Of one text, and of a pair.
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "decoder": ("$A </s>", "$A $B </s>"),
}
TEMPLATE = (
    "{% for m in messages %}<|turn|> {{ m.role }}: {{ m.content if m.content is string else m.content[0].text }} "
    "{% endfor %}</s>{% if add_generation_prompt %}<|turn|> yes no{% endif %}{{ note }}"
)


def words(count, first=20):
    return " ".join(f"w{20 + (first + 7 * place) % 111}" for place in range(count))


# With a blank, a capital, spellings of special tokens, and lengths on both sides of the limit.
TEXTS = ["w21", "", " w30  W30\n", "w22 </s> w23 <pad> w24", *(words(n, n) for n in (9, 21, 22, 23, 24, 60))]


def tokenizer(kind, **settings):
    vocabulary = [*_WORDS, *(f"w{index}" for index in range(len(_WORDS), 131))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(*_FRAMES[kind], [("<s>", START), ("</s>", END)])
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL, strict=False))
    inputs = ["input_ids", *["token_type_ids"] * (kind == "bert"), "attention_mask"]
    settings = {"model_max_length": LIMIT, "additional_special_tokens": ["<|turn|>"], **names, **settings}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **settings)


def save_model(folder, case="bert", task="", config=None, **tokenizer_settings):
    """As transformers saves it. `task` is the end of an auto class's name. Returns the model."""
    fields = config_of(case)
    fields.update({"pad_token_id": PAD, "num_labels": 1, **(config or {})})
    model = randomised(getattr(transformers, f"AutoModel{task}").from_config(fields, **attention_of(fields)))
    model.save_pretrained(folder)
    kind = "bert" if case == "bert" else "roberta" if "bert" in case else "decoder"
    tokenizer(kind, **tokenizer_settings).save_pretrained(folder)
    return model


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def pooling(*flags, **fields):
    flagged = {f"pooling_mode_{flag}": True for flag in flags}
    return "Pooling", {"word_embedding_dimension": 32, **flagged, **fields}


def dense(inputs, outputs, activation="activation.Tanh", **fields):
    sizes = {"in_features": inputs, "out_features": outputs}
    return "Dense", {**sizes, "activation_function": f"torch.nn.modules.{activation}", **fields}


MEAN, LAST, NORMALIZE = pooling("mean_tokens"), pooling("lasttoken"), ("Normalize", None)


def save_modules(folder, *modules, transformer=None, **settings):
    """In the layout of sentence-transformers 2 to 5, which published models have. A module is a name and a config."""
    entries = [("Transformer", ""), *((name, f"{index}_{name}") for index, (name, _) in enumerate(modules, 1))]
    listed = [
        {"name": str(i), "path": p, "type": f"sentence_transformers.models.{n}"} for i, (n, p) in enumerate(entries)
    ]
    write(folder / "modules.json", listed)
    write(folder / "sentence_bert_config.json", transformer or {})
    write(folder / "config_sentence_transformers.json", settings)
    generator = torch.Generator().manual_seed(0)
    for (name, path), (_, config) in zip(entries[1:], modules, strict=True):
        if config is not None:
            write(folder / path / "config.json", config)
        if name == "Dense":
            shape = config["out_features"], config["in_features"]
            shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config.get("bias", True) else {})
            shapes |= {"residual.weight": shape} if config.get("use_residual") and shape[0] != shape[1] else {}
            tensors = {key: 0.2 * torch.randn(size, generator=generator) for key, size in shapes.items()}
            safetensors.torch.save_file(tensors, folder / path / "model.safetensors")
    return folder


def library():
    try:
        import sentence_transformers
    except ImportError as error:
        needs.skip("embedders", str(error))
    return sentence_transformers


def their_embedder(folder, **options):
    return library().SentenceTransformer(str(folder), device="cpu", **options)


def their_reranker(folder, **options):
    return library().CrossEncoder(str(folder), device="cpu", **options)
