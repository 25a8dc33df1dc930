"""Splits the named cases over all ranks, and compares each with the whole model."""

import contextlib
import copy
import io
import sys
import weakref

import torch

import shardwise
from edits import EDITS, last
from processes import failure_of, report
from reference import build_model, error
from unknown_models import CASES, build, inputs_for, policy_for

shardwise.init_distributed()
torch.set_num_threads(1)
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()


def split(model, policy, **options):
    options = {"tensor_parallel": {"tp_size": ranks}, "timeout": 60, **options}
    return shardwise.init_inference(model, injection_policy=policy, **options)


def generated(model, seed, **options):
    inputs = {name: value for name, value in inputs_for(model, model.device).items() if "decoder" not in name}
    torch.manual_seed(seed)
    out = model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True, **options)
    return out.sequences.tolist(), torch.stack(out.logits)


@torch.no_grad()
def compare(case):
    model, policy = build(case)
    whole = copy.deepcopy(model)
    originals = {name: (weakref.ref(p.untyped_storage()), p.shape) for name, p in model.named_parameters()}
    with contextlib.redirect_stderr(io.StringIO()) as said:
        engine = split(model, policy)
    cut = {name: p for name, p in model.named_parameters() if p.shape != originals[name][1]}
    inputs, whole = inputs_for(model, engine.device), whole.to(engine.device)
    real = inputs["attention_mask"].bool() if "decoder_input_ids" not in inputs else slice(None)
    errors, same_tokens = [error(engine(**inputs).logits[real], whole(**inputs).logits[real])], []
    ways = [{}, {"do_sample": True, "top_k": 0}, {"num_beams": 2}]
    if case == "seed_oss":
        ways.append({"cache_implementation": "static", "disable_compile": True})
    for options in ways if model.can_generate() else []:
        (ours, our_logits), (theirs, their_logits) = generated(engine, rank, **options), generated(whole, 0, **options)
        same_tokens.append(ours == theirs)
        errors.append(error(our_logits, their_logits))
    return {
        "said": said.getvalue(),
        "error": float(max(errors)),
        "same_tokens": same_tokens,
        "shares": {name: p.untyped_storage().nbytes() / whole.get_parameter(name).nbytes for name, p in cut.items()},
        "unfreed": [name for name in cut if originals[name][0]() is not None],
    }


@torch.no_grad()
def in_16_bits():
    errors = {}
    for case, dtype in [("t5", torch.half), ("seed_oss", torch.bfloat16)]:
        engine = split(*build(case), dtype=dtype)
        inputs, whole = inputs_for(engine, engine.device), build(case)[0].to(engine.device)
        expected, ours = whole(**inputs).logits[0], engine(**inputs).logits[0]
        assert ours.dtype == dtype
        errors[case] = [float(error(logits, expected)) for logits in (ours, whole.to(dtype)(**inputs).logits[0])]
    return errors


def refused(case, names=None):
    model, policy = build(case)
    if names is None:
        next(p for name, p in model.named_parameters() if name.endswith("wo.weight")).data += rank
    expected = model(**inputs_for(model)).logits
    failure = failure_of(lambda: split(model, policy_for(model, names) if names else policy, dtype=torch.half))
    assert torch.equal(model(**inputs_for(model)).logits, expected)
    return failure


def misuse():
    engine = split(*build("seed_oss"))
    ids = torch.tensor([[5, 9]], device=engine.device)
    found = {
        "norm_over_heads": refused("flex_olmo", {"FlexOlmoDecoderLayer": "o_proj"}),
        "first_for_last": refused("t5", {"T5Block": "DenseReluDense.wi"}),
        "other_weights": refused("t5"),
        "other_ids": failure_of(lambda: engine(ids + rank)),
        "other_option": failure_of(lambda: engine.generate(ids, max_new_tokens=2 + rank)),
        "other_call": failure_of(lambda: engine.generate(ids) if rank else engine(ids)),
        "attentions": failure_of(lambda: engine(ids, output_attentions=True)),
        "backward": failure_of(lambda: engine(ids, labels=ids).loss.backward()),
        "save": failure_of(lambda: engine.save_pretrained("unused")),
        "copy": failure_of(lambda: copy.deepcopy(engine.module)),
        "again": failure_of(lambda: split(engine, {})),
    }
    stop = [lambda ids, *_, **__: torch.tensor([rank == 1 and ids.shape[1] == 5], device=ids.device)]
    assert engine.generate(ids, max_new_tokens=9, stopping_criteria=stop).shape == (1, 5)

    hasty = split(*build("seed_oss"), timeout=2)
    found["alone"] = failure_of(lambda: hasty(ids)) if rank == 0 else None
    engine(ids)
    return found


def read_a_weight(model, _):
    mlp = last(model).mlp
    mlp.register_forward_hook(lambda _, __, out: out + mlp.up_proj.weight.std())


@torch.no_grad()
def edited():
    found = {}
    for name, edit in {
        "hook": EDITS["hook"],
        "weight read": read_a_weight,
        "one rank": EDITS["hook"] if rank == 1 else lambda *_: None,
    }.items():
        model = build_model("llama")
        edit(model, None)
        expected, shapes = model(inputs_for(model)["input_ids"]).logits, [p.shape for p in model.parameters()]
        with contextlib.redirect_stderr(io.StringIO()) as said:
            engine = split(model, {})
        found[name] = {
            "error": float(error(engine(inputs_for(model, engine.device)["input_ids"]).logits, expected)),
            "cut": sum(p.shape != shape for p, shape in zip(model.parameters(), shapes, strict=True)),
            "said": said.getvalue(),
        }
    return found


for name in sys.argv[1:]:
    report(
        **{name: compare(name) if name in CASES else {"16-bit": in_16_bits, "misuse": misuse, "edited": edited}[name]()}
    )
