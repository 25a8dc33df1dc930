"""/v1/embeddings and /v1/rerank, through the clients that applications use."""

import contextlib
import json

import numpy as np
import openai
import pytest

from embedders import END, LIMIT, MEAN, NORMALIZE, START, TEXTS, dense, save_model, save_modules, tokenizer, words
from servers import NAME, command_serving, serving
from shardwise.server.limits import Limits

FITTING = TEXTS[:7]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("embedder"))
    return save_modules(folder, MEAN, dense(32, 20), NORMALIZE, prompts={"query": "w40 "})


@pytest.fixture(scope="module")
def embedder(folder):
    with serving(folder, tp=2, limits=Limits(queue=100, reply_bytes=2**19)) as client:
        yield client


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("reranker"), "bert", "ForSequenceClassification")
    with serving(folder, limits=Limits(reply_bytes=2**19)) as client:
        yield client


def embed(client, inputs, **fields):
    reply = client.openai.embeddings.create(model=NAME, input=inputs, **fields)
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data], np.float32)


def post(client, path, **fields):
    response, content = client.ask("POST", path, fields)
    return response.status, json.loads(content)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # Left to itself, the client asks for base64.
def test_text_and_ids_give_the_bits_of_embed(embedder, encoding):
    expected, ids = embedder.model.embed(FITTING), tokenizer("bert")(FITTING).input_ids
    for inputs, rows in [(FITTING, expected), (FITTING[0], expected[:1]), (ids, expected), (ids[0], expected[:1])]:
        assert np.array_equal(embed(embedder, inputs, encoding_format=encoding), rows)


def test_usage_counts_every_token_that_ran(embedder):
    before = embedder.metrics()["prompt_tokens_total"]
    reply = embedder.openai.embeddings.create(model=NAME, input=["w21", words(5)], user="someone")
    assert (reply.model, reply.object, reply.usage.prompt_tokens, reply.usage.total_tokens) == (NAME, "list", 10, 10)
    embedder.wait_for(prompt_tokens_total=before + 10)


def test_dimensions_prompts_and_truncation(embedder):
    model = embedder.model
    expected = model.embed(FITTING, truncate_dim=6, normalize_embeddings=True)
    assert np.array_equal(embed(embedder, FITTING, dimensions=6), expected)
    assert np.array_equal(embed(embedder, "w21", extra_body={"prompt_name": "query"})[0], model.embed("w40 w21"))
    for count, kept in [(-1, LIMIT), (1000, LIMIT), (7, 7)]:
        for long in (words(60), tokenizer("bert")(words(60), verbose=False).input_ids):
            found = embed(embedder, long, extra_body={"truncate_prompt_tokens": count})
            assert np.array_equal(found[0], model.embed(words(kept - 2)))


def test_a_request_may_have_more_inputs_than_the_queue_has_places(embedder):
    texts = [words(index % 9, index) for index in range(2048)]
    assert np.array_equal(embed(embedder, texts), embedder.model.embed(texts))


def test_langchain_gets_embeddings_of_text_and_an_error_for_tiktokens_ids(embedder, monkeypatch):
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    options = {"model": NAME, "base_url": str(embedder.openai.base_url), "api_key": "none", "max_retries": 0}
    found = OpenAIEmbeddings(**options, check_embedding_ctx_length=False).embed_documents(FITTING)
    assert np.array_equal(np.array(found, np.float32), embedder.model.embed(FITTING))

    ranks = {bytes([byte]): byte for byte in range(256)}  # In place of a vocabulary that would be downloaded.
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    for name in ("encoding_for_model", "get_encoding"):
        monkeypatch.setattr(tiktoken, name, lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_query("w21")


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"input": []}, "input", "send 1 to 2048"),
        ({"input": ["w21"] * 2049}, "input", "it holds 2049 inputs"),
        ({"input": ["w21", [5]]}, "input", "give text, a list of texts"),
        ({"input": [True]}, "input", "give text, a list of texts"),
        ({"input": ["w21", words(LIMIT - 1)]}, "input", f"is {LIMIT} tokens, and input[1] makes more"),
        ({"input": words(LIMIT) * 20_000}, "input", "set truncate_prompt_tokens to -1"),
        ({"input": [START, 2**70, END]}, "input", "input[0] has an id outside the vocabulary"),
        ({"input": [[START, END], [21, 22]]}, "input", "input[1] lacks the ids"),
        ({"input": [START, END], "prompt_name": "query"}, "prompt_name", "applies to text"),
        ({"input": "w21", "prompt_name": "other"}, None, "'other' is unknown"),
        ({"input": "w21", "dimensions": 21}, "dimensions", "1 to 20"),
        ({"input": "w21", "encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        ({"input": "w21", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "give the tokens to keep"),
        ({"input": "w21", "truncate_prompt_tokens": 2}, None, "leaves no room"),
        ({"input": "w21", "stream": True}, "stream", "is not a field"),
        ({"input": ["w21"] * 2048, "encoding_format": "float"}, None, "the reply could take"),
    ],
)
def test_bad_embedding_requests(embedder, fields, param, message):
    status, reply = post(embedder, "/v1/embeddings", **fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert message in reply["error"]["message"]


def test_rerank_gives_the_ranking_of_the_model(reranker):
    documents = [*TEXTS[:5], 'w25 "é" \U0001f600']
    ranking = reranker.model.rerank("w50", documents)
    expected = [{"index": entry["corpus_id"], "relevance_score": entry["score"]} for entry in ranking]
    status, reply = post(reranker, "/v1/rerank", model=NAME, query="w50", documents=documents)
    assert status == 200
    assert reply["results"] == [entry | {"document": {"text": documents[entry["index"]]}} for entry in expected]
    assert reply["usage"]["total_tokens"] == sum(map(len, tokenizer("bert")(["w50"] * 6, documents).input_ids))
    fields = {"query": "w50", "documents": [{"text": text} for text in documents], "return_documents": False}
    assert post(reranker, "/v1/rerank", **fields, top_n=2)[1]["results"] == expected[:2]
    assert post(reranker, "/v1/rerank", query="w50", documents=[])[1]["results"] == []
    (cut,) = post(reranker, "/v1/rerank", query="w50", documents=[words(60)], truncate_prompt_tokens=-1)[1]["results"]
    assert cut["relevance_score"] == reranker.model.rerank("w50", [words(60)], truncation=True)[0]["score"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": "w21"}, "give a list of at most 2048 texts"),
        ({"documents": ["w21"] * 2049}, "give a list of at most 2048 texts"),
        ({"documents": ["w21", 5]}, "documents[1].text=5 is not valid"),
        ({"documents": [{"image": "x"}]}, "documents[0].image is not a field"),
        ({"documents": ["w21", words(LIMIT)]}, "documents[1] makes more"),
        ({"documents": ["w21" + " " * 2**19]}, "the reply could take"),
        ({"documents": ["w21"], "top_n": -1}, "top_n=-1 is not valid"),
    ],
)
def test_bad_rerank_requests(reranker, fields, message):
    status, reply = post(reranker, "/v1/rerank", query="w50", **fields)
    assert status == 400
    assert message in reply["error"]["message"]


def test_a_route_of_another_task_names_the_right_one(embedder, reranker):
    for client, path, fields, right in [
        (embedder, "/v1/rerank", {"query": "w50", "documents": ["w21"]}, "/v1/embeddings"),
        (embedder, "/v1/completions", {"prompt": "w21"}, "/v1/embeddings"),
        (reranker, "/v1/embeddings", {"input": "w21"}, "/v1/rerank"),
    ]:
        status, reply = post(client, path, **fields)
        assert (status, reply["error"]["code"]) == (400, "unsupported_model")
        assert reply["error"]["message"].endswith(f"use {right}")
    assert post(embedder, "/v1/embeddings", model="other", input="w21")[0] == 404


def test_the_other_routes_of_an_embedding_model(embedder):
    assert embedder.openai.models.list().data[0].max_model_len == LIMIT
    assert post(embedder, "/tokenize", prompt="w21")[1]["tokens"] == [START, 21, END]
    assert post(embedder, "/detokenize", tokens=[21, 22])[1] == {"prompt": "w21 w22"}


def test_long_requests_are_bounded_hold_their_places_and_end_when_the_client_leaves(tmp_path):
    length = 2**16
    save_model(
        tmp_path, "qwen3", "ForSequenceClassification", {"max_position_embeddings": length}, model_max_length=length
    )
    fields = {"query": "w21 " * (length - 2), "documents": ["w22"] * 16}  # Minutes of work.
    with serving(tmp_path, limits=Limits(queue=16)) as client:
        status, reply = post(client, "/v1/rerank", **fields | {"documents": ["w22"] * 2048})
        assert (status, reply["error"]["code"]) == (400, "max_tokens_per_request")
        with contextlib.closing(client.begin(fields, "/v1/rerank")):
            client.wait_for(queue_length=16, sequences_running=1)
            assert post(client, "/v1/rerank", query="w21", documents=["w22"])[0] == 429
        assert client.wait_until_idle()["steps_total"] < length // 256
        client.wait_for(**{"requests_total /v1/rerank 499": 1})


def test_the_command_embeds_without_pytorch_within_its_limit(folder, embedder, tmp_path):
    with command_serving(folder, tmp_path / "log", "--reproducible", "--max-model-len", 8, key="secret") as client:
        assert np.array_equal(embed(client, "w21 w22"), embed(embedder, "w21 w22"))
        with pytest.raises(openai.BadRequestError, match="maximum context length is 8 tokens"):
            embed(client, words(7))
    assert "w22" not in (tmp_path / "log").read_text()
