"""What speculative decoding gains with real weights, for one request at a time. Times include the prompt."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import shardwise

LETTER = (
    "Dear Ms. Okafor, thank you for your letter of 3 March about the leaking roof of the village hall. Our builder "
    "visited on Tuesday and found that eleven slates are missing on the north side, and that the gutter above the "
    "kitchen door has come loose. The timber underneath is still sound. We can begin the repair on 4 April, and expect "
    "it to take four days if the weather stays dry. The hall can remain open, but the car park will be shut while the "
    "scaffolding is up. Please let us know by Friday whether these dates suit the committee."
)
REPORT = (
    "The ferry left the harbour at six in the morning with nine passengers and a cargo of seed potatoes. Fog came down "
    "an hour later, and the captain slowed to five knots. Near the outer buoy, a deckhand heard a whistle and saw a "
    "small fishing boat whose engine had failed. The crew threw a line, took the two fishermen aboard, and towed their "
    "boat to the island. The ferry arrived ninety minutes late, and nobody on board complained about the delay."
)
CODE = '''def summarize_orders(orders, tax_rate):
    """Return the total price of the paid orders of each customer."""
    totals = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        price = order["quantity"] * order["unit_price"]
        if order["discount"] > 0:
            price = price * (1 - order["discount"])
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0) + price * (1 + tax_rate)
    return totals
'''

# train_heads.py has none of these topics.
PROMPTS = {
    "editing": [
        f"Fix the spelling of this text:\n\n{LETTER.replace('visited', 'visted').replace('weather', 'wether')}",
        f"Correct the grammar of this text:\n\n{REPORT.replace('threw', 'throwed').replace('came down', 'come down')}",
        f"Rename the variable totals to sums in this code:\n\n```python\n{CODE}```",
    ],
    "quoting": [
        f"Repeat this text word for word:\n\n{LETTER}",
        f"Repeat this text word for word:\n\n{REPORT}",
        f"Copy this code exactly:\n\n```python\n{CODE}```",
    ],
    "chat": [
        "Why do bees live in colonies?",
        "I have a free weekend in Lisbon. What would you suggest?",
        "My neighbour's tree is blocking my window. How do I bring it up politely?",
        "Should I repair my old washing machine or buy a new one?",
    ],
}
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.7},
}
REST_SECONDS = 0.05  # For the last engine's threads to stop spinning.


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    drafted: int = 0
    accepted: int = 0


Generate = Callable[[list[dict[str, str]], dict[str, Any]], Answer]


def through_shardwise(flags: argparse.Namespace, speculate: str | None) -> Generate:
    options = {name: getattr(flags, name) for name in ("device", "dtype", "quantize", "threads", "reproducible")}
    model = shardwise.load(flags.model, speculate=speculate, **options)

    def generate(messages: list[dict[str, str]], sampling: dict[str, Any]) -> Answer:
        result = model.generate(messages=messages, max_new_tokens=flags.new_tokens, seed=0, **sampling)
        return Answer(result.token_ids, result.drafted_tokens, result.accepted_tokens)

    return generate


def through_transformers(flags: argparse.Namespace, **options: Any) -> Generate:
    import torch
    import transformers

    torch.set_num_threads(flags.threads or torch.get_num_threads())
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.dtype or "auto").to(flags.device)

    def generate(messages: list[dict[str, str]], sampling: dict[str, Any]) -> Answer:
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        torch.manual_seed(0)
        output = model.generate(**inputs.to(flags.device), max_new_tokens=flags.new_tokens, **sampling, **options)
        return Answer(output[0, inputs["input_ids"].shape[1] :].tolist())

    return generate


def run_in_turns(
    engines: dict[str, Generate], prompts: list[str], sampling: dict[str, Any], repeats: int
) -> dict[str, tuple[float, list[Answer]]]:
    """Each engine's tokens a second, from the median time of each prompt, and its last answers."""
    answers: dict[str, list[Answer]] = {name: [] for name in engines}
    seconds = dict.fromkeys(engines, 0.0)
    for prompt in prompts:
        runs: dict[str, list[tuple[float, Answer]]] = {name: [] for name in engines}
        for _ in range(repeats):
            for name, generate in engines.items():
                time.sleep(REST_SECONDS)
                start = time.perf_counter()
                answer = generate([{"role": "user", "content": prompt}], sampling)
                runs[name].append((time.perf_counter() - start, answer))
        for name, own in runs.items():
            seconds[name] += statistics.median(taken for taken, _ in own)
            answers[name].append(own[-1][1])
    return {name: (sum(len(answer.tokens) for answer in own) / seconds[name], own) for name, own in answers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--heads", metavar="FOLDER", help="also draft with these heads, such as train_heads.py's")
    parser.add_argument("--transformers", action="store_true", help="also time it, with and without prompt lookup")
    parser.add_argument("--task", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--sampling", nargs="+", choices=SAMPLING, default=list(SAMPLING))
    parser.add_argument("--new-tokens", type=int, default=128, help="at most")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reproducible", action="store_true", help="then fail if drafts change any token")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype")
    parser.add_argument("--quantize")
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()

    engines = {"plain": through_shardwise(flags, None), "lookup": through_shardwise(flags, "lookup")}
    if flags.heads:
        engines["heads"] = through_shardwise(flags, flags.heads)
    if flags.transformers:
        engines["transformers"] = through_transformers(flags)
        engines["transformers lookup"] = through_transformers(flags, prompt_lookup_num_tokens=10)
    for generate in engines.values():
        generate([{"role": "user", "content": "Say hello."}], SAMPLING["greedy"])

    print("task     sampling engine               tokens  tokens/s  ratio  accepted  tokens a pass  same tokens")
    changed = False
    for task in flags.task:
        for sampling in flags.sampling:
            results = run_in_turns(engines, PROMPTS[task], SAMPLING[sampling], flags.repeats)
            for name, (rate, answers) in results.items():
                is_peer = name.startswith("transformers")
                plain_rate, plain = results["transformers" if is_peer else "plain"]
                same = sum(own.tokens == theirs.tokens for own, theirs in zip(answers, plain, strict=True))
                changed |= same < len(plain) and not is_peer
                tokens = sum(len(answer.tokens) for answer in answers)
                drafted, accepted = sum(each.drafted for each in answers), sum(each.accepted for each in answers)
                gain = f"{accepted / drafted:10.0%}{tokens / (tokens - accepted):15.2f}" if drafted else ""
                print(
                    f"{task:9}{sampling:9}{name:20}{tokens:7}{rate:10.1f}{rate / plain_rate:7.2f}{gain:25}"
                    f"{same:8} of {len(plain)}",
                    flush=True,
                )
    if changed and flags.reproducible:
        raise SystemExit("drafts changed some tokens")


if __name__ == "__main__":
    main()
