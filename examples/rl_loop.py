"""Policy gradients, with the engine and the trainer taking turns on one device:  python examples/rl_loop.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise

name = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
device = "cuda:0" if torch.cuda.is_available() else "cpu"
policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-5)
engine = shardwise.load(name, device=device, reproducible=True)
prompt = AutoTokenizer.from_pretrained(name)("The best thing about summer is").input_ids
sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": [], "logprobs": True}

for step in range(3):
    samples = engine.generate(prompt, max_new_tokens=16, num_return_sequences=8, seed=step, **sampling)
    assert [score.logprobs for score in engine.score(prompt, samples)] == [sample.logprobs for sample in samples]
    engine.sleep(keep_weights=False)  # The trainer has the device to itself.

    rewards = torch.tensor([len(set(sample.token_ids)) / 16 for sample in samples], device=device)  # No repeats.
    ids = torch.tensor([prompt + sample.token_ids for sample in samples], device=device)
    logits = policy(ids).logits[:, len(prompt) - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, len(prompt) :, None]).squeeze(-1)
    ratios = (logprobs - torch.tensor([sample.logprobs for sample in samples], device=device)).exp()
    (-(rewards - rewards.mean())[:, None] * ratios).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()  # PyTorch keeps what it has freed until it is told.

    engine.update_weights(policy)  # It also wakes the engine; after a plain sleep(), so would wake().
    print(f"step {step}: mean reward {rewards.mean():.3f}")
