"""CTranslate2, with a model that its own converter makes."""

import contextlib
import dataclasses
import tempfile
from typing import Any

import ctranslate2
import tokenizers
import transformers

from shardwise import _core
from shardwise.bench.engines.engine import Engine, Task
from shardwise.bench.engines.pytorch import build_model
from shardwise.errors import UnsupportedError


class _Converter(ctranslate2.converters.TransformersConverter):  # type: ignore[misc]
    """Its tokens are the ids, spelt out."""

    def __init__(self, task: Task, folder: str) -> None:
        task.config.save_pretrained(folder)
        super().__init__(folder)
        self._task = task

    def load_model(self, *_: Any, **__: Any) -> Any:
        return build_model(self._task)

    def load_tokenizer(self, *_: Any, **__: Any) -> Any:
        words = tokenizers.models.WordLevel({str(token): token for token in range(self._task.spec.vocabulary)}, "0")
        special = {"bos_token": "0", "eos_token": "0", "unk_token": "0"}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special)


def start(task: Task, stack: contextlib.ExitStack) -> Engine:
    if task.device != "cpu" or task.config.model_type == "gpt_neo":
        raise UnsupportedError("--peer ctranslate2 runs on the CPU, and has no GPT-Neo; omit it")
    if task.dtype.name not in ctranslate2.get_supported_compute_types("cpu"):
        task = dataclasses.replace(task, dtype=_core.DType.float32)
    with tempfile.TemporaryDirectory() as folder:
        _Converter(task, folder).convert(f"{folder}/model", quantization=task.dtype.name)
        generator = ctranslate2.Generator(f"{folder}/model", compute_type=task.dtype.name, intra_threads=task.threads)
    stack.callback(generator.unload_model)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        tokens = [list(map(str, prompt)) for prompt in prompts]
        results = generator.generate_batch(tokens, max_length=new_tokens, end_token=[], include_prompt_in_result=False)
        return [result.sequences_ids[0] for result in results]

    return Engine(f"CTranslate2 {ctranslate2.__version__}", task.dtype, generate)
