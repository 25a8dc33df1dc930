"""What a model will take of each device, without loading it."""

from dataclasses import dataclass, replace
from typing import Any

from shardwise import _core, devices, links
from shardwise._util import arguments, extras
from shardwise.checkpoints.files import is_file, read_json
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.unmerged import Lora, UnmergedAdapters
from shardwise.cli import offload_plan
from shardwise.cli.load_flags import LoadFlags
from shardwise.results import RankMemory
from shardwise.speculation import Speculator, Target
from shardwise.vision.opening import tower_parameters

_USUAL_LENGTH = 2048


@dataclass(frozen=True)
class Plan:
    model: str
    dtype: str
    quantize: str | None
    kv_cache_dtype: str | None
    device: str  # "cpu" or "cuda".
    batch: int
    length: int
    split: links.Split
    ranks: list[RankMemory]  # Stage by stage.
    fits: bool
    verdict: str
    suited_split: links.Split | None  # For as many ranks, if they are on cards whose links are known.
    advice: str | None
    speculate: str | None
    adapters: list[str]
    vision_tower: int  # Its bytes, which are among the weights of rank 0. Zero unless it was asked for.
    host_tables: int  # The bytes of n-gram and token tables that all ranks together keep in host memory.
    offloading: offload_plan.Offloading | None


def _default_dtype(folder: ModelFolder) -> Any:
    manifest = folder.path / _core.MANIFEST_NAME
    return (
        read_json(manifest).get("dtype") if is_file(manifest) else folder.config().to_dict().get("dtype") or "float32"
    )


def _free_memory_here(names: list[str]) -> tuple[list[_core.FreeMemory], int]:
    """GPUs that the machine lacks are taken to be like its first. Also returns how many those are."""
    present = {"cpu", *(f"cuda:{index}" for index in range(_core.count_gpus().count))}
    first = _core.free_memory_of(names[0] if names[0] in present else "cuda:0")
    found = {
        name: _core.free_memory_of(name) if name in present else _core.FreeMemory(name, name, first.free)
        for name in names
    }
    return [found[name] for name in names], len(set(names) - present)


def plan(
    model: str,
    flags: LoadFlags,
    *,
    batch: int,
    length: int | None,
    memory: str | None,
    speculate: str | None = None,
    lora: Lora = None,
    images: bool = False,
) -> Plan:
    """With `memory`, each rank is taken to have a device of that size, by default a GPU."""
    if images:
        extras.require_torch("--images")  # Before transformers is imported, which looks for it only once.
    size = None if memory is None else arguments.byte_count("memory", memory)
    device = flags.devices or ("cuda" if size else None)
    options = devices.engine_options(tp=flags.tp, pp=flags.pp, device=device, threads=flags.threads)
    placed, quantization = options.devices, devices.parse_quantization(flags.quantize)
    folder = flags.folder(model, config_only=True)
    family, spec = folder.describe(quantization)
    folder.correct_formats(family, spec)
    if spec.tied_head and folder.adapter_unties_head(family, spec):
        spec.tied_head = False
    Speculator(speculate, Target.of(folder, family, spec, quantization), flags.token, config_only=True).configure(
        options
    )
    spec.adapters = UnmergedAdapters(lora, family, spec, flags.token).specs
    wanted = devices.wanted_dtype(flags.dtype)
    stored = devices.parse_dtype(_default_dtype(folder)) if wanted is None else wanted
    length = min(spec.context, _USUAL_LENGTH) if length is None else arguments.integer("length", length)
    setup = _core.Setup(
        placed.ranks, stored, placed.on_gpu, placed.threads_per_rank, arguments.integer("batch", batch), length
    )
    setup.stages, setup.speculation = placed.stages, options.speculation
    setup.cache_format = devices.parse_cache_format(flags.kv_cache_dtype)
    setup.cuts = _core.Cuts.ON_LEAVES if flags.reproducible else _core.Cuts.EVEN
    setup.offload = flags.offload
    tower = tower_parameters(folder) * (4 if stored == _core.DType.float32 else 2) if images else 0

    if size:
        usable, lacking = _core.usable_memory(size, placed.on_gpu), 0
        memories = [_core.FreeMemory(f"rank {rank}'s device", str(rank), usable) for rank in range(placed.ranks)]
    else:
        memories, lacking = _free_memory_here(placed.names)
    if tower:
        first = _core.FreeMemory(memories[0].name, "beside the tower", max(memories[0].free - tower, 0))
        memories = [first if each.name == first.name else each for each in memories]
    planned = _core.plan_ranks(spec, setup, memories)
    ranks = [RankMemory._of(rank.use) for rank in planned]
    ranks[0] = replace(ranks[0], weights=ranks[0].weights + tower)
    misfit = _core.explain_misfit(spec, setup, memories)
    if misfit is None and lacking:
        misfit = f"this machine would need {lacking} more GPU{'s' * (lacking > 1)} like its first"
    if misfit is None and not size:
        misfit = _core.explain_host_misfit(planned)
    where = f"{_core.format_bytes(size)} a rank" if size else "this machine"
    verdict = f"It does not fit {where}: {misfit}." if misfit else f"It fits {where}."
    offloading = None
    if flags.offload and not misfit:
        usual = _core.plan_ranks(spec, setup.for_one_token(), memories)
        offloading = offload_plan.describe(planned, usual, placed, reproducible=flags.reproducible)
        if short := _core.explain_host_misfit(planned):
            verdict += f" It does not fit this host: {short}."
    quantized, kind = devices.quantization_name(spec.quantization), "cuda" if placed.on_gpu else "cpu"
    suited, advice = None, None
    if placed.on_gpu and placed.ranks > 1:
        suited, advice = links.recommendation(spec, placed.ranks, None if size else links.find_topology(placed.names))
    split = links.Split(placed.stage_ranks, placed.stages)
    types = stored.name, quantized, devices.cache_format_name(setup.cache_format)
    return Plan(
        model,
        *types,
        kind,
        batch,
        length,
        split,
        ranks,
        not misfit,
        verdict,
        suited,
        advice,
        speculate,
        spec.adapter_names,
        tower,
        sum(each.on_host for rank in planned for each in rank.weights if each.role == _core.WeightRole.token_tables),
        offloading,
    )
