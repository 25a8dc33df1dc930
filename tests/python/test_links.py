"""The traffic model, and the advice that `plan` and `load` take from it, on machines with made-up links."""

import json
from types import SimpleNamespace

import pytest

from shardwise import _core, devices, links
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe
from shardwise.families.blocks import changed
from shardwise.links import Link
from test_plan import output_of

CONFIG = make_config(*SHAPES["llama-3-8b"])
_, LLAMA = describe(CONFIG)

MACHINES = {
    "nvlink": lambda first, second: Link.NVLINK,
    "pcie": lambda first, second: Link.PCIE_PEER,
    "no peers": lambda first, second: Link.HOST_MEMORY,
    "bridged pairs": lambda first, second: Link.NVLINK if first // 2 == second // 2 else Link.PCIE_PEER,
}


@pytest.fixture
def machine(monkeypatch):
    """Makes this one seem to have four cards."""

    def install(name):
        monkeypatch.setattr(_core, "count_gpus", lambda: SimpleNamespace(count=4))
        monkeypatch.setattr(_core, "free_memory_of", lambda device: _core.FreeMemory(device, device, 80 * 10**9))
        monkeypatch.setattr(links, "link_between", lambda a, b: Link.SAME_CARD if a == b else MACHINES[name](a, b))

    return install


def advice(spec=LLAMA, **options):
    return links.advice(spec, devices.engine_options(**{"device": "cuda"} | options).devices)


def test_every_link_that_the_engine_reports_is_known():
    assert {*_core.LinkKind.__members__, "NETWORK"} == set(Link.__members__)


def test_a_real_card_is_its_own_link_unless_host_memory_is_forced(gpu, monkeypatch):
    monkeypatch.delenv("SHARDWISE_GPU_TRANSPORT", raising=False)
    assert advice(tp=2, device=gpu) is None
    monkeypatch.setenv("SHARDWISE_GPU_TRANSPORT", "host")
    assert "through host memory" in advice(tp=2, device=gpu)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_traffic_is_what_a_two_shot_all_reduce_moves(ranks):
    owned = 24 * 4096 * 4 // ranks  # Bytes of a rank's float32 rows.
    partials, normed = (ranks - 1) * owned, (ranks - 1) * owned // 2
    assert links.all_reduce_bytes(ranks * owned, ranks, Link.NVLINK) == pytest.approx(partials + normed)
    written = partials + owned // 2
    assert links.all_reduce_bytes(ranks * owned, ranks, Link.HOST_MEMORY) == pytest.approx(written + partials + normed)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "pcie",
            {"tp": 2},
            "tp=2 moves 1.6 GB a rank through PCIe, where a stage passes on 33.6 MB; pp=2 is predicted",
        ),
        ("no peers", {"tp": 4}, "4.4 GB a rank through host memory"),
        ("no peers", {"tp": 2, "pp": 2}, "; pp=4 is predicted"),
        ("bridged pairs", {"tp": 4}, "; tp=2 with pp=2 is predicted"),
        ("bridged pairs", {"device": ["cuda:1", "cuda:2"]}, "while tp=2 still decodes a single one faster"),
    ],
)
def test_load_advises_stages_over_a_slow_link(machine, name, options, expected):
    machine(name)
    assert expected in advice(**options)
    assert "\n" not in advice(**options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nvlink", {"tp": 4}),
        ("bridged pairs", {"tp": 2, "pp": 2}),
        ("pcie", {"pp": 2}),
        ("pcie", {"tp": 2, "device": "cuda:0"}),
        ("pcie", {"tp": 2, "device": "cpu"}),
        ("pcie", {"tp": 8}),
        ("pcie", {"tp": 2, "spec": changed(LLAMA, layers=LLAMA.layers[:1])}),
    ],
)
def test_load_says_nothing_where_stages_are_no_help_or_links_are_unknown(machine, name, options):
    machine(name)
    assert advice(**options) is None


def test_load_goes_by_the_link_in_use_if_the_reported_one_has_failed(machine):
    machine("nvlink")
    placed = devices.engine_options(device="cuda", tp=2).devices
    assert links.advice(LLAMA, placed) is None
    assert "through host memory" in links.advice(LLAMA, placed, through_host=True)


def test_only_the_first_process_advises_and_keeps_all_reduces_within_a_host(machine):
    machine("nvlink")
    job = {"names": ["cuda:0"], "on_gpu": True, "stage_ranks": 4, "stages": 1, "ranks_here": [0, 1]}
    line = links.advice(LLAMA, SimpleNamespace(**job, first_rank=0))
    assert "through the network" in line
    assert "; tp=2 with pp=2 is predicted" in line
    assert links.advice(LLAMA, SimpleNamespace(**job, first_rank=1)) is None
    assert links.advice(LLAMA, SimpleNamespace(**job | {"stage_ranks": 2, "stages": 2}, first_rank=0)) is None


@pytest.mark.parametrize(
    ("name", "flags", "suited", "words"),
    [
        ("nvlink", ["--pp", 4], {"tp": 4, "pp": 1}, "tp=4 suits these links: over NVLink"),
        ("pcie", ["--tp", 2], {"tp": 1, "pp": 2}, "pp=2 suits these links"),
        ("bridged pairs", ["--tp", 2, "--pp", 2], {"tp": 2, "pp": 2}, "tp=2 with pp=2 suits these links"),
        ("pcie", ["--tp", 2, "--device", "cuda:1"], None, "share one card"),
        ("nvlink", ["--tp", 2, "--memory", "24GB"], None, "The links are unknown"),
        ("nvlink", ["--tp", 8], None, "The links are unknown"),
    ],
)
def test_plan_names_the_split_that_suits_the_links(machine, tmp_path, name, flags, suited, words):
    machine(name)
    CONFIG.save_pretrained(tmp_path)
    assert json.loads(output_of(tmp_path, "--device", "cuda", *flags, "--json"))["suited_split"] == suited
    assert words in output_of(tmp_path, "--device", "cuda", *flags)
