"""How a folder's model embeds or reranks, with sentence-transformers' meanings and defaults."""

import enum
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.module_files import LIST_NAME, SETTINGS_NAME, TRANSFORMER_NAMES, ModuleFiles
from shardwise.embedding.fields import Fields
from shardwise.embedding.layers import ACTIVATIONS, Layer, Residual, normalize, read_linear
from shardwise.errors import ConfigError, UnsupportedError

_log = logging.getLogger("shardwise.embedding")

# With the flags of older configs, in the order in which those join several modes.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_VECTOR, _SCORES = "sentence_embedding", "scores"  # sentence-transformers' names for what one module hands the next.


class Source(enum.Enum):
    """What is read of the transformer: its task, its output and the next module's name for that."""

    STATES = ("feature-extraction", "last_hidden_state", "token_embeddings")
    CLASSIFIER = ("sequence-classification", "logits", _SCORES)
    LOGITS = ("text-generation", "logits", "causal_logits")


@dataclass
class TextRules:
    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=lambda: {"query": "", "document": ""})
    default_prompt_name: str | None = None
    # How a message holds its text, "flat" or "structured". "auto" uses a chat template if there is one, and None never.
    message_format: str | None = "auto"
    template: str | None = None  # The name of one of the tokenizer's chat templates, or a template's text.
    add_generation_prompt: bool = False
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Recipe:
    task: Literal["embed", "rerank"]
    source: Source
    width: int  # Of the rows that `layers` give.
    text: TextRules = field(default_factory=TextRules)
    poolings: tuple[str, ...] = ()
    include_prompt: bool = True
    score_tokens: tuple[int, ...] = ()  # The score is the first one's logit, less the second's if there is one.
    layers: list[Layer] = field(default_factory=list)
    activation: Layer = ACTIVATIONS["Sigmoid"]  # Of a score.
    truncate_dim: int | None = None
    companions: dict[str, bytes] = field(default_factory=dict)

    @property
    def needs_head(self) -> bool:
        return self.source is Source.LOGITS

    def drop_head(self, spec: _core.ModelSpec) -> None:
        """A head that is the token table takes no memory, and need not be in the checkpoint."""
        if not self.needs_head:
            spec.tied_head, spec.head_bias = True, False


def refuse_nested_model(folder: ModelFolder) -> None:
    """Before the config is read, which such a folder does not have at its top."""
    if files := folder.module_files():
        kind, path = files.modules()[0]
        if path.strip("./"):
            raise ConfigError(
                f"{folder.name}'s {LIST_NAME} starts with {kind} in {path}, and shardwise needs a Transformer at the "
                "folder's top; if it is one, load the model in sentence-transformers and save it again"
            )


def read_recipe(folder: ModelFolder, spec: _core.ModelSpec) -> Recipe | None:
    """None for a model that generates. Only the weights of the small modules are read."""
    config, files = folder.config_fields(), folder.module_files()
    recipe = _ModuleReader(files, folder.name, spec).read(config) if files else _default_recipe(folder, config, spec)
    if recipe and recipe.source is Source.CLASSIFIER and (labels := folder.whole_config().num_labels) != 1:
        if spec.causal and not files:
            return None
        raise UnsupportedError(
            f"{folder.name} is a classifier with {labels} labels, and rerank needs one score; "
            "run it through init_inference"
        )
    return recipe


def _default_recipe(folder: ModelFolder, config: Mapping[str, Any], spec: _core.ModelSpec) -> Recipe | None:
    if any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return Recipe("rerank", Source.CLASSIFIER, 1, activation=_score_activation(Fields("", {}), config))
    if spec.causal:
        return None
    _log.warning("%s has no %s, so its embedding is the mean of its tokens' states", folder.name, LIST_NAME)
    return Recipe("embed", Source.STATES, spec.embedding, poolings=("mean",))


def _activation(fields: Fields, name: str, default: str) -> Layer:
    path = fields.typed(name, str, f"torch.{default}")
    if not path.startswith("torch.") or path.rpartition(".")[2] not in ACTIVATIONS:
        raise fields.refusal(name, f"shardwise implements only PyTorch's {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[path.rpartition(".")[2]]


def _score_activation(settings: Fields, config: Mapping[str, Any]) -> Layer:
    """Each generation of sentence-transformers has kept it in another place."""
    model = Fields("the model's config", config)
    places = [(settings, "activation_fn"), (model.part("sentence_transformers"), "activation_fn")]
    oldest = (model, "sbert_ce_default_activation_function")
    return _activation(*next((place for place in places if place[0].get(place[1])), oldest), "Sigmoid")


class _ModuleReader:
    def __init__(self, files: ModuleFiles, name: str, spec: _core.ModelSpec) -> None:
        self._files, self._name, self._spec = files, name, spec
        self._recipe = Recipe("embed", Source.STATES, spec.embedding, companions=files.companions)
        self._output = ""  # Of the latest module.

    def read(self, config: Mapping[str, Any]) -> Recipe:
        self._settings(Fields(*self._files.config("", [SETTINGS_NAME])), config)
        readers = {
            "Transformer": ("", self._transformer),
            "Pooling": (Source.STATES.value[2], self._pooling),
            "LogitScore": (Source.LOGITS.value[2], self._logit_score),
            "Dense": (_VECTOR, self._dense),
            "Normalize": (_VECTOR, self._normalize),
            "Dropout": (_VECTOR, lambda _: None),
        }
        for kind, path in self._files.modules():
            short = kind.rpartition(".")[2]
            if not kind.startswith("sentence_transformers.") or short not in readers:
                raise self._refusal(f"lists {kind}, and shardwise implements only {', '.join(readers)}")
            needed, read_module = readers[short]
            if needed != self._output:
                raise self._refusal(f"has {short} where the modules before it give {self._output or 'nothing'}")
            read_module(path)
        wanted = _VECTOR if self._recipe.task == "embed" else _SCORES
        if self._output != wanted or (wanted == _SCORES and self._recipe.width != 1):
            raise self._refusal(f"ends in {self._output}, and not in one {'vector' if wanted == _VECTOR else 'score'}")
        return self._recipe

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._name}'s {LIST_NAME} {problem}; use sentence-transformers for this model")

    def _module(self, path: str, *, is_required: bool = True) -> Fields:
        return Fields(*self._files.config(path, ["config.json"], is_required=is_required))

    def _settings(self, fields: Fields, config: Mapping[str, Any]) -> None:
        recipe, text, prompts = self._recipe, self._recipe.text, fields.part("prompts")
        if (
            fields.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer")
            == "CrossEncoder"
        ):
            recipe.task, recipe.activation = "rerank", _score_activation(fields, config)
        text.prompts |= {name: prompts.typed(name, str, "") for name in prompts.rest()}
        text.default_prompt_name = fields.typed("default_prompt_name", str)
        if text.default_prompt_name not in (None, *text.prompts):
            raise fields.refusal("default_prompt_name", f"name one of its prompts: {', '.join(text.prompts)}")
        recipe.truncate_dim = fields.size("truncate_dim")
        fields.refuse_rest("__version__", "keep_in_fp32_modules", "requirements", "similarity_fn_name")

    def _transformer(self, path: str) -> None:
        recipe, text, fields = self._recipe, self._recipe.text, Fields(*self._files.config(path, TRANSFORMER_NAMES))
        sources = {source.value[0]: source for source in Source if self._spec.causal or source is not Source.LOGITS}
        recipe.source = sources[fields.choice("transformer_task", sources, Source.STATES.value[0])]
        _, method_output, output = recipe.source.value
        self._output = fields.choice("module_output_name", [output], output)
        recipe.width = recipe.width if recipe.source is Source.STATES else 1
        text.max_seq_length = fields.size("max_seq_length")
        text.do_lower_case = fields.typed("do_lower_case", bool, False)

        modalities = fields.part("modality_config")
        is_chat = modalities.get("message") is not None  # Plain text then goes through the template too.
        modality = modalities.part("message" if is_chat else "text")
        modality.choice("method", ["forward"], "forward")
        modality.choice("method_output_name", [method_output], method_output)
        text.message_format = modality.choice("format", ("flat", "structured"), "flat") if is_chat else None

        processing = fields.part("processing_kwargs")
        template = processing.part("chat_template")
        text.template = template.typed("chat_template", str)
        text.add_generation_prompt = template.typed("add_generation_prompt", bool, False)
        if not template.typed("restore_suffix", bool, True):
            raise template.refusal("restore_suffix", "shardwise always keeps the end of the template")
        text.template_arguments = template.rest()
        processing.refuse_rest("audio", "image", "video")
        fields.refuse_rest("unpad_inputs")

    def _pooling(self, path: str) -> None:
        recipe, fields = self._recipe, self._module(path)
        flagged = [mode for mode, flag in _POOLING_FLAGS.items() if fields.typed(flag, bool)]
        modes = fields.get("pooling_mode", flagged or "mean")
        recipe.poolings = tuple(modes) if isinstance(modes, list) else (modes,)
        if not recipe.poolings or not all(mode in list(_POOLING_FLAGS) for mode in recipe.poolings):
            raise fields.refusal("pooling_mode", f"the modes are {', '.join(_POOLING_FLAGS)}")
        recipe.include_prompt = fields.typed("include_prompt", bool, True)
        recipe.width *= len(recipe.poolings)
        fields.refuse_rest("embedding_dimension", "word_embedding_dimension")
        self._output = _VECTOR

    def _logit_score(self, path: str) -> None:
        fields = self._module(path)
        for name in ("true_token_id", "false_token_id"):
            token = fields.typed(name, int)
            if token is not None or name == "true_token_id":
                if token is None or not 0 <= token < self._spec.vocabulary:
                    raise fields.refusal(name, f"give an id from 0 to {self._spec.vocabulary - 1}")
                self._recipe.score_tokens += (token,)
        fields.choice("module_input_name", [self._output], self._output)
        fields.refuse_rest()
        self._output = _SCORES

    def _hand_on(self, fields: Fields, *irrelevant: str) -> None:
        fields.choice("module_input_name", [_VECTOR], _VECTOR)
        self._output = fields.choice("module_output_name", [_VECTOR, _SCORES], _VECTOR)
        fields.refuse_rest(*irrelevant)

    def _dense(self, path: str) -> None:
        recipe, fields, stored = self._recipe, self._module(path), self._files.tensors(path)
        source, inputs = f"{self._name}'s {path}", recipe.width
        linear = read_linear(stored, "linear", inputs, source, bias=fields.typed("bias", bool, True))
        branch, recipe.width = (linear, _activation(fields, "activation_function", "Tanh")), len(linear.weight)
        if not fields.typed("use_residual", bool):
            recipe.layers += branch
        elif inputs == recipe.width:
            recipe.layers.append(Residual(branch, ACTIVATIONS["Identity"]))
        else:
            recipe.layers.append(Residual(branch, read_linear(stored, "residual", inputs, source, bias=False)))
        self._hand_on(fields, "in_features", "out_features")

    def _normalize(self, path: str) -> None:
        self._recipe.layers.append(normalize)
        self._hand_on(self._module(path, is_required=False))
