"""Models that span hosts. NCCL_HOSTID makes the processes of this machine count as several."""

import concurrent.futures
import re
import signal
import subprocess
import time

import pytest

import warm
from processes import SCRIPTS, environment, job_variables, reports, run_ranks
from servers import NAME, NEVER_ENDS, Client, serving
from test_process_ranks import check_process_group

pytest_plugins = ["server_fixtures"]


def test_all_that_ranks_do_together(device, reference, load, tmp_path):
    hosts, transport = ("aab", "torch.distributed") if device == "cpu" else ("ab", "NCCL")
    assert f"{transport}, across hosts" in check_process_group(
        device, reference, load, tmp_path, len(hosts), hosts=hosts
    )


def test_the_bits_of_one_rank_and_no_leak(device, reference, load):
    source = reference("gptj-12_heads")
    found = reports(run_ranks(device, 3, SCRIPTS / "across_hosts.py", source.folder, device, hosts="abc")[0])
    alone = load(source, dtype="float16", reproducible=True)
    assert len(found) == 3
    for rank in found:
        assert "across hosts" in rank["summary"]
        assert "needs devices of one kind" in rank["unlike"] or re.search("portable|sm_60", rank["summary"])
        assert rank["logits"] == alone.logits([*range(100)] * 2).tobytes().hex()
        assert rank["tokens"] == alone.generate([5], do_sample=True, seed=1, max_new_tokens=20).token_ids
    for rank in found:
        for kind in zip(*rank["counts"][1:], strict=True):
            assert kind[-1] - kind[0] < len(kind) - 1, kind  # Less than one for each load.


@pytest.fixture
def served(tiny, tmp_path, hosts, launched):
    """`shardwise serve` as two ranks: the processes that were started, and rank 0's client."""
    flags = ["--port", 0, "--name", NAME, "--device", "cpu", "--threads", 1, "--reproducible", "--timeout", 60]
    start, variables = [warm.python(), "-m"], job_variables(2, hosts)
    if launched:
        start, variables = [*warm.launch(), "--num_gpus", 2, "--module", "--no_local_rank"], [{"DS_ACCELERATOR": "cpu"}]
    command, log = list(map(str, [*start, "shardwise", "serve", tiny.folder, *flags])), tmp_path / "log"
    with log.open("w") as output:
        ranks = [subprocess.Popen(command, env=environment(**own), stderr=output) for own in variables]
    try:
        while not (found := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
            assert all(rank.poll() is None for rank in ranks), log.read_text()
            time.sleep(0.02)
        client = Client(int(found[1]))
        with client.openai:
            yield ranks, client
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.mark.parametrize(("hosts", "launched"), [("ab", False), (None, True)])
def test_rank_0_serves_and_drains(tiny, served, launched):
    def ask(client, seed):
        fields = {"seed": seed, "max_tokens": 40, "stop": ["e", "ab"], "presence_penalty": 0.5, "logprobs": 2, "n": 2}
        fields["extra_body"] = {"structured_outputs": {"regex": "[0-9]{20}"}} if seed % 3 == 0 else {}
        return client.complete(prompt="x" * (70 + seed), echo=seed % 2 == 0, **fields).choices

    ranks, client = served
    with serving(tiny.folder) as alone, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: ask(client, seed), range(8))) == [ask(alone, seed) for seed in range(8)]
    with client.complete(prompt="a", max_tokens=100_000, stream=True, **NEVER_ENDS) as abandoned:
        next(abandoned)
    client.wait_until_idle()

    stream = client.complete(prompt="a", max_tokens=200, stream=True, **NEVER_ENDS)
    for rank in ranks:
        rank.send_signal(signal.SIGTERM)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert [rank.wait(60) for rank in ranks] == ([1] if launched else [0, 0])


@pytest.mark.parametrize(("hosts", "launched"), [(None, False)])
def test_an_idle_server_finds_out_that_a_rank_has_died(served):
    ranks, client = served
    assert client.complete(prompt="a", max_tokens=3, **NEVER_ENDS).usage.completion_tokens == 3
    ranks[1].kill()
    client.wait_for(engine_up=0)
    response, content = client.ask("GET", "/health")
    assert (response.status, b"rank 1 has ended" in content) == (503, True)
    ranks[0].send_signal(signal.SIGTERM)
    assert ranks[0].wait(60) == 1
