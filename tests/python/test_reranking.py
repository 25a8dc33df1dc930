"""Model.rerank gives the scores of sentence-transformers' CrossEncoder."""

import numpy as np
import pytest
import torch
import transformers

import needs
from embedders import (
    END,
    LIMIT,
    NO,
    TEMPLATE,
    TEXTS,
    TURN,
    YES,
    dense,
    pooling,
    save_model,
    save_modules,
    their_reranker,
    words,
)
from reference import TOLERANCE, error
from shardwise import loading
from shardwise.checkpoints.folder import ModelFolder
from shardwise.errors import ArgumentError, ConfigError, InputError, NotFoundError, UnsupportedError

CLASSIFIER = "ForSequenceClassification"
IDENTITY = "torch.nn.modules.linear.Identity"
RAW = {"sbert_ce_default_activation_function": IDENTITY}
PLAIN_TEXTS = [text for text in TEXTS if "<" not in text]


def scores(ranking):
    return np.array([entry["score"] for entry in sorted(ranking, key=lambda entry: entry["corpus_id"])])


def assert_alike(ours, theirs, query="w50 w51", documents=TEXTS, **options):
    found = ours.rerank(query, documents, truncation=True, **options)
    assert error(scores(found), scores(theirs.rank(query, documents, **options))) < TOLERANCE


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("case", ["bert", "distilbert", "roberta", "xlm-roberta", "qwen3", "gpt2"])
@torch.no_grad()
def test_scores_are_those_of_transformers_classifiers(load, tmp_path, case, tp, pp):
    """GPT-2's pad token is its end token, which its classifier passes over."""
    theirs = save_model(tmp_path, case, CLASSIFIER, RAW | ({"pad_token_id": END} if case == "gpt2" else {}))
    ours, encode = load(tmp_path, tp=tp, pp=pp), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for query in ("w50", words(22), words(40)):
        pairs = [encode([query], [text], truncation=True, return_tensors="pt") for text in TEXTS]
        expected = torch.cat([theirs(**pair).logits[0] for pair in pairs])
        assert error(scores(ours.rerank(query, TEXTS, truncation=True)), expected) < TOLERANCE


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("case", ["bert", "roberta"])
def test_every_pair_is_cut_as_transformers_cuts_it(load, tmp_path, case, side):
    save_model(tmp_path, case, CLASSIFIER, truncation_side=side)
    reader, encode = load(tmp_path)._task.reader, transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = [words(count, count) for count in range(LIMIT + 4)]
    for query in texts:
        expected = encode([query] * len(texts), texts, truncation=True).input_ids
        assert [tokens.ids for tokens in reader.texts(texts, "", LIMIT, query)] == expected


@pytest.mark.parametrize("config", [{}, RAW, {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}])
def test_the_activation_and_prompts_in_each_layout(load, tmp_path, config):
    save_model(tmp_path / "old", "bert", CLASSIFIER, config)
    assert_alike(load(tmp_path / "old"), their_reranker(tmp_path / "old"))
    theirs = their_reranker(tmp_path / "old", max_length=12, prompts={"ask": "w40 "}, default_prompt_name="ask")
    theirs.save(str(tmp_path / "current"), create_model_card=False)
    ours = load(tmp_path / "current")
    assert_alike(ours, theirs)
    assert_alike(ours, theirs, prompt="w41 w42 ")


def test_a_score_from_pooling_and_dense_modules(load, tmp_path):
    save_model(tmp_path)
    head = dense(32, 8), dense(8, 1, "linear.Identity", module_output_name="scores")
    save_modules(tmp_path, pooling("cls_token"), *head, model_type="CrossEncoder")
    assert_alike(load(tmp_path), their_reranker(tmp_path))


@pytest.mark.parametrize("task", ["ForCausalLM", CLASSIFIER])
def test_a_decoder_that_reads_the_pair_through_its_chat_template(load, tmp_path, task):
    """As Qwen3-Reranker does. A language model's score is the logit of "yes" less that of "no"."""
    templates = {"default": "{{ messages[0].content }}", "reranker": TEMPLATE}
    save_model(tmp_path / "lm", "qwen3", task, {"tie_word_embeddings": False}, chat_template=templates)
    theirs = their_reranker(tmp_path / "lm", prompts={"ask": "w40"}, activation_fn=torch.nn.Identity())
    arguments = {"chat_template": "reranker", "add_generation_prompt": True, "note": " w60"}
    theirs[0].processing_kwargs = {"chat_template": arguments}
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    loading.shard(ModelFolder(tmp_path / "model"), tmp_path / "shards", 2, None)
    for ours in (load(tmp_path / "model", tp=2), load(tmp_path / "shards", pp=2)):
        assert_alike(ours, theirs, documents=PLAIN_TEXTS)
        assert_alike(ours, theirs, documents=PLAIN_TEXTS, prompt_name="ask")
    (tokens,) = ours._task.reader.texts(["<|turn|>"], "", LIMIT, "<|turn|>")
    assert tokens.ids.count(TURN) == 3  # The template's own.
    assert tokens.ids[-4:] == [TURN, YES, NO, 60]


def test_a_saved_cross_encoder_scores_alike(load, tmp_path):
    save_model(tmp_path / "whole", "bert", CLASSIFIER, RAW)
    whole = load(tmp_path / "whole", reproducible=True)
    whole.save(tmp_path / "saved")
    loading.shard(ModelFolder(tmp_path / "whole"), tmp_path / "shards", 3, None)
    for name in ("saved", "shards"):
        assert load(tmp_path / name, tp=2, reproducible=True).rerank("w50", TEXTS[:5]) == whole.rerank("w50", TEXTS[:5])


def test_the_ranking_and_bad_calls(load, tmp_path):
    save_model(tmp_path, "bert", CLASSIFIER)
    model = load(tmp_path, reproducible=True)
    ranking = model.rerank("w50", iter(TEXTS[:5] * 2))
    assert ranking == sorted(ranking, key=lambda entry: (-entry["score"], entry["corpus_id"]))
    assert sorted(entry["corpus_id"] for entry in ranking) == list(range(10))
    assert model.rerank("w50", TEXTS[:5] * 2, top_k=3) == ranking[:3]
    assert (model.task, model.rerank("w50", [])) == ("rerank", [])
    with pytest.warns(UserWarning, match="documents are cut"):
        model.rerank("w50", TEXTS)
    with pytest.raises(InputError, match=r"documents\[5\] passes the model's limit"):
        model.rerank("w50", TEXTS, truncation=False)
    with pytest.raises(ArgumentError, match="documents='w21' is a str; give a list of texts"):
        model.rerank("w50", "w21")
    with pytest.raises(InputError, match="top_k=-1 is negative"):
        model.rerank("w50", ["w21"], top_k=-1)
    with pytest.raises(UnsupportedError, match="made to rerank; to embed"):
        model.embed("w50")


def test_models_that_cannot_give_a_score_are_refused(load, tmp_path):
    save_model(tmp_path / "labels", "bert", CLASSIFIER, {"num_labels": 3})
    with pytest.raises(UnsupportedError, match="a classifier with 3 labels, and rerank needs one score"):
        load(tmp_path / "labels")
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}</s>"
    save_model(tmp_path / "roles", "qwen3", CLASSIFIER, chat_template=only_users)
    with pytest.raises(ConfigError, match="leaves out messages whose role is query or document"):
        load(tmp_path / "roles")


@pytest.mark.hub
def test_a_published_cross_encoder(load):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    try:
        ours = load(name, tp=2)
    except NotFoundError as problem:
        needs.skip("hub", str(problem))
    documents = ["Cats purr.", "Mont Blanc is 4,806 m high.", "", "The Alps are high, and snowy. " * 100]
    assert_alike(ours, their_reranker(name), "How tall is Mont Blanc?", documents)
    assert ours.rerank("How tall is Mont Blanc?", documents[:3])[0]["corpus_id"] == 1
