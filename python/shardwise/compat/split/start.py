"""init_inference on several ranks, for a model that the engine cannot run."""

import json

import torch

from shardwise import _core
from shardwise.compat.config import InferenceConfig
from shardwise.compat.split.blocks import BlockError
from shardwise.compat.split.edited import edited_layout
from shardwise.compat.split.group import Group
from shardwise.compat.split.layers import become_share
from shardwise.compat.split.layout import Layout, is_in_a_layer, owner_of
from shardwise.compat.split.lockstep import keep_in_step
from shardwise.compat.split.plan import plan_layout
from shardwise.compat.split.policy import advice, cannot_be_honoured, named_outputs, policy_layout
from shardwise.compat.split.rehearsal import rehearse
from shardwise.compat.split.weights import fingerprint, keep_share, whole_matrices
from shardwise.distributed.job import Job
from shardwise.distributed.rendezvous import members_of_group
from shardwise.errors import ConfigError, UnsupportedError


def _refuse_what_needs_the_engine(model: torch.nn.Module, settings: InferenceConfig, family: str) -> None:
    load_it = "load the weights with from_pretrained"
    for is_asked, what, fix in [
        (settings.quantizes, settings.quantization.name, "use torch.float16 or torch.bfloat16, without quantize"),
        (settings.reproducible, "reproducible=True", "omit it"),
        (settings.kv_cache_dtype, "kv_cache_dtype", "omit it"),
        (settings.speculate, "speculate", "omit it"),
        (settings.checkpoint, "checkpoint=", f"omit it, and {load_it}"),
        (settings.save_path, "save_mp_checkpoint_path", "omit it, and call save_pretrained before init_inference"),
        (any(parameter.is_meta for parameter in model.parameters()), "a model on the meta device", load_it),
    ]:
        if is_asked:
            raise UnsupportedError(f"{what} is not supported for {family} models, which PyTorch runs; {fix}")


def _trial(model: torch.nn.Module, layout: Layout, group: Group) -> tuple[set[str], str]:
    """The cuts that some rank could not try, and the first fault that any rank found."""
    try:
        mine = sorted(rehearse(model, layout, group.rank)), ""
    except BlockError as error:
        mine = [], str(error)
    untried, faults = zip(*map(json.loads, group.exchange("trial", json.dumps(mine).encode())), strict=True)
    return set().union(*untried), next(filter(None, faults), "")


def _join(model: torch.nn.Module, layout: Layout, settings: InferenceConfig, job: Job, device: torch.device) -> Group:
    group = Group(settings.members or members_of_group(job, settings.tp_size), device, settings.timeout)
    if rank := group.first_dissenter("weights", fingerprint(model, layout) + str(settings.dtype).encode()):
        raise ConfigError(
            f"ranks 0 and {rank} have different weights, dtypes or policies; load the same model on every rank"
        )
    return group


def _cut(model: torch.nn.Module, layout: Layout, group: Group, dtype: torch.dtype | None) -> str:
    """Returns what this rank then holds, in words."""
    before, whole = _count(model), whole_matrices(model, layout)
    keep_share(model, layout, group.rank, group.device, dtype)
    for path, sizes in layout.sizes.items():
        setattr(*owner_of(model, path), sizes[group.rank])
    for path, cut in layout.cuts.items():
        become_share(model.get_submodule(path), cut, group)
    keep_in_step(model, group)

    held = _core.format_bytes(sum(parameter.nbytes for parameter in model.parameters()))
    return (
        f"{held} of weights a rank ({_count(model) / before:.0%}); "
        f"whole on every rank: {', '.join([*whole, 'norms and other vectors'])}"
    )


def split_edited_model(
    model: torch.nn.Module, settings: InferenceConfig, job: Job, device: torch.device, reason: str, *, may_cut: bool
) -> str:
    """For a model of a known family whose own code must run. Returns a line that says what was done."""
    layout = edited_layout(model, settings.tp_size) if may_cut else Layout()
    group = _join(model, layout, settings, job, device)
    holdings, place = _cut(model, layout, group, settings.dtype), f"{group.size} ranks on {device.type}"
    if not layout.cuts:
        return f"run whole by PyTorch on each of {place}, since {reason}"
    return f"split inside PyTorch over {place} ({group.transport}), since {reason}; {holdings}"


def split_model(
    model: torch.nn.Module, settings: InferenceConfig, job: Job | None, family: str, device: torch.device
) -> str:
    """Returns a line that says what was done. A refusal leaves the model as it was."""
    ranks, policy = settings.tp_size, named_outputs(settings.injection_policy)
    _refuse_what_needs_the_engine(model, settings, family)
    layout = policy_layout(model, policy, ranks) if policy else plan_layout(model, ranks)
    if not policy and not any(map(is_in_a_layer, layout.cuts)):  # Some plans name only the embedding and the head.
        raise ConfigError(
            f"shardwise has no kernels for {family} models and transformers has no usable tensor-parallel plan for "
            f"them, so tp_size={ranks} needs an injection_policy; {advice(model)}"
        )
    if job is None or job.size == 1:
        raise ConfigError(
            f"{family} models are split inside PyTorch, which needs a process for each rank; "
            f"start the script with `shardwise launch --num_gpus {ranks}`, or set tp_size to 1"
        )

    group = _join(model, layout, settings, job, device)
    untried, fault = _trial(model, layout, group)
    if fault and policy:
        raise cannot_be_honoured(fault)
    if fault:
        layout = plan_layout(model, ranks, in_blocks=False)
    elif untried:
        layout.cut_alone(model, untried)

    alone = f", with an exchange for each of {len(untried)} matrices that no trial reached" if untried else ""
    source = "injection_policy" if policy else "transformers' tensor-parallel plan"
    return (
        f"split inside PyTorch by {source} over {ranks} ranks on {device.type} ({group.transport})"
        f"{alone}; {_cut(model, layout, group, settings.dtype)}"
    )


def _count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
