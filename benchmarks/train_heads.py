"""Briefly trains EAGLE-3 heads for a small chat model on the CPU, from its own answers, in speculators' layout.

Needs PyTorch 2.9 or newer, for Muon. `speculation.py --heads FOLDER` measures what the heads gain.
"""

import argparse
import ctypes
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional

import shardwise

TEMPLATES = """Explain {} in simple terms.|What is the history of {}?|Write a short story about {}.|Tell me about {}.
Give me five tips about {}.|What are the pros and cons of {}?|Write an email to a colleague about {}.
Why do people care about {}?|How can a beginner learn about {}?|Write a poem about {}.|Describe {} to a child.
What are common mistakes that people make with {}?|I am worried about {}. What should I do?|How does {} work?
Write a blog post about {}.|Summarize the main ideas behind {}.|What might {} look like in fifty years?
List some surprising facts about {}.|Can you help me plan a talk on {}?|What is your opinion of {}?
Write a dialogue between two friends who discuss {}.|Make a step-by-step guide to {}.|How does {} affect daily life?
My friend keeps talking about {}. What questions could I ask?|Write a Python function that has to do with {}.
Write a short quiz on {}, with answers.|What is the difference between {} and {}?|How are {} and {} related?"""

TOPICS = """photosynthesis, climate change, machine learning, the Roman Empire, baking bread, running a marathon, jazz,
black holes, the stock market, vaccines, gardening, chess, the internet, electric cars, meditation, learning Spanish,
job interviews, saving money, the French Revolution, volcanoes, DNA, databases, public speaking, a healthy diet,
dogs, cats, travel in Japan, photography, democracy, Shakespeare, solar power, the ocean, remote work, social media,
buying a house, probability, gravity, evolution, cybersecurity, painting, football, coffee, time management, friendship,
recycling, the human brain, inflation, ancient Egypt, video games, playing the piano, camping, raising children,
starting a business, sorting algorithms, the Moon, earthquakes, philosophy, yoga, cooking pasta, World War II, stress,
web design, electricity, farming, architecture, birds, the immune system, taxes, writing a novel, marketing, geometry,
weather forecasts, trains, university, teamwork, movies, fashion, dinosaurs, robots, the Renaissance, human rights,
swimming, customer service, a birthday party, moving to a new city, chemistry, rainforests, insurance, smartphones,
leadership, mythology, first aid, cloud computing, museums, city planning, a lost key, an old lighthouse, dragons,
a job offer, prime numbers, the Industrial Revolution, bicycles, journalism, memory, volunteering, a wedding, rivers"""

HELD_OUT_TOPICS = "glaciers, knitting, the printing press, compilers, sailing, antibiotics, opera, retirement"

PROMPTS_A_BATCH = 64
ANSWER_TOKENS = 176
SEQUENCES_A_STEP = 8
TARGET_TEMPERATURE = 0.6  # Greedy decoding accepts only the likeliest token, so the heads learn a sharper choice.
STATE_LOSS_WEIGHT = 2.0  # With so little text, also matching the model's last state gives more to learn from.


@dataclass(frozen=True)
class Example:
    """A prompt and its answer, or a padded batch of them. Each tensor has a row a token."""

    ids: torch.Tensor
    answered: torch.Tensor
    """Whether the model wrote the token."""
    features: torch.Tensor
    """The states that enter the chosen layers, side by side."""
    final: torch.Tensor
    """The state that the model's head reads."""


def batch_of(examples: list[Example]) -> Example:
    columns = zip(*(vars(example).values() for example in examples), strict=True)
    return Example(*(torch.nn.utils.rnn.pad_sequence(list(column), batch_first=True) for column in columns))


def prompts(topics: str, rng: random.Random) -> list[str]:
    """Every template with every topic, shuffled."""
    names = [topic.strip() for topic in topics.split(",")]
    templates = TEMPLATES.replace("\n", "|").split("|")
    texts = [template.format(name, rng.choice(names)) for template in templates for name in names]
    return rng.sample(texts, len(texts))


class Teacher:
    """The model twice: shardwise writes answers, and transformers gives the states behind them."""

    def __init__(self, name: str) -> None:
        self.writer = shardwise.load(name, device="cpu", prefix_cache=True)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
        self.model.requires_grad_(False)
        layers = self.model.config.num_hidden_layers
        self.layer_ids = [layers // 4, 2 * layers // 3, layers - 1]

    def examples(self, texts: list[str], **sampling: Any) -> Iterator[Example]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        asked = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        answers = self.writer.generate(asked, max_new_tokens=ANSWER_TOKENS, **sampling)
        for prompt, answer in zip(asked, answers, strict=True):
            ids = torch.tensor(prompt + answer.token_ids)
            output = self.model.base_model(ids[None], output_hidden_states=True, use_cache=False)
            features = torch.cat([output.hidden_states[layer][0] for layer in self.layer_ids], dim=1)
            yield Example(ids, torch.arange(len(ids)) >= len(prompt), features, output.last_hidden_state[0])


class Heads:
    """One Llama layer with `fc_norm` and `norm_output`. The token table and the head's rows stay the model's."""

    def __init__(self, teacher: Teacher, vocabulary: torch.Tensor) -> None:
        self.config = config = teacher.model.config
        self.vocabulary = vocabulary
        self.table = teacher.model.get_input_embeddings().weight.detach()
        self.head = teacher.model.get_output_embeddings().weight.detach()[vocabulary]
        self.rotary = teacher.model.base_model.rotary_emb
        hidden, inner = config.hidden_size, config.intermediate_size
        # The newest token reaches the layer only through its values, so every head has keys and values of its own.
        attended = config.num_attention_heads * config.head_dim
        shapes = {f"layers.0.self_attn.{part}_proj": (attended, 2 * hidden) for part in "qkv"} | {
            "fc": (hidden, 3 * hidden),
            "layers.0.self_attn.o_proj": (hidden, attended),
            "layers.0.mlp.gate_proj": (inner, hidden),
            "layers.0.mlp.up_proj": (inner, hidden),
            "layers.0.mlp.down_proj": (hidden, inner),
        }
        norms = [f"fc_norm.{index}" for index in range(3)]
        norms += [f"layers.0.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")]
        self.matrices = {name: torch.randn(shape) * 0.5 / shape[1] ** 0.5 for name, shape in shapes.items()}
        self.norms = {name: torch.ones(hidden) for name in norms}
        self.norms["norm"] = teacher.model.base_model.norm.weight.detach().float()
        for weight in (self.matrices | self.norms).values():
            weight.requires_grad_()

    def project(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x.bfloat16(), self.matrices[name].bfloat16())

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.norms[name], self.config.rms_norm_eps)

    def rotate(self, x: torch.Tensor, first: int) -> torch.Tensor:
        cos, sin = self.rotary(x, first + torch.arange(x.shape[2])[None])
        low, high = x.chunk(2, dim=-1)
        return x * cos + torch.cat([-high, low], dim=-1) * sin

    def unroll(self, batch: Example, depth: int) -> Iterator[torch.Tensor]:
        """The state behind each draft of a chain, for a chain from every position at once.

        Row i of draft d reads token i + d + 1 and predicts the next. It attends to the first drafts' rows up to i,
        and to its own chain, as it will when decoding.
        """
        parts = batch.features.chunk(3, dim=-1)
        state = self.project("fc", torch.cat([self.norm(f"fc_norm.{i}", part) for i, part in enumerate(parts)], -1))
        length = state.shape[1]
        future = torch.full((length, length), -torch.inf, dtype=torch.bfloat16).triu(1)
        keys, values = [], []
        for draft in range(depth):
            token = self.norm("layers.0.input_layernorm", self.table[batch.ids.roll(-draft - 1, dims=1)])
            both = torch.cat([token, self.norm("layers.0.hidden_norm", state)], dim=-1).bfloat16()
            query, key, value = (
                self.project(f"layers.0.self_attn.{part}_proj", both)
                .unflatten(-1, (-1, self.config.head_dim))
                .transpose(1, 2)
                for part in "qkv"
            )
            query = self.rotate(query, draft) * self.config.head_dim**-0.5
            keys.append(self.rotate(key, draft))
            values.append(value)
            own_scores = [(query * own).sum(-1, keepdim=True) for own in keys[1:]]
            shares = torch.cat([query @ keys[0].mT + future, *own_scores], dim=-1).softmax(-1)
            mixed = shares[..., :length] @ values[0]
            for index, own in enumerate(values[1:]):
                mixed = mixed + shares[..., length + index, None] * own
            state = state.float() + self.project("layers.0.self_attn.o_proj", mixed.transpose(1, 2).flatten(2))
            x = self.norm("layers.0.post_attention_layernorm", state).bfloat16()
            x = functional.silu(self.project("layers.0.mlp.gate_proj", x)) * self.project("layers.0.mlp.up_proj", x)
            state = self.norm("norm", state + self.project("layers.0.mlp.down_proj", x))
            yield state

    def logits(self, state: torch.Tensor) -> torch.Tensor:
        return functional.linear(state.bfloat16(), self.head).float()

    def loss(self, batch: Example, depth: int) -> torch.Tensor:
        wanted = (self.logits(batch.final) / TARGET_TEMPERATURE).softmax(-1)
        total = torch.zeros(())
        for ahead, state in enumerate(self.unroll(batch, depth), start=1):
            rows = batch.answered[:, ahead:]
            own, final = state[:, :-ahead][rows], batch.final[:, ahead:][rows].float()
            choice = functional.cross_entropy(self.logits(own), wanted[:, ahead:][rows])
            distance = (own - final).square().mean() / final.var(0).mean()
            total = total + (choice + STATE_LOSS_WEIGHT * distance) / ahead
        return total

    def acceptance(self, examples: list[Example], depth: int) -> list[float]:
        """For each place in a chain, the share of chains that are right up to it."""
        batch = batch_of(examples)
        starts = batch.answered[:, 1:-depth] & batch.answered[:, depth + 1 :]
        right, shares = starts, []
        for ahead, state in enumerate(self.unroll(batch, depth), start=2):
            drafts = self.vocabulary[self.logits(state).argmax(-1)]
            right = right & (drafts == batch.ids.roll(-ahead, dims=1))[:, : starts.shape[1]]
            shares.append(float(right.sum() / starts.sum()))
        return shares

    def save(self, folder: Path, model: str, layer_ids: list[int]) -> None:
        weights = self.matrices | self.norms | {"lm_head": self.head}
        tensors = {f"{name}.weight": weight.detach().bfloat16() for name, weight in weights.items()}
        tensors["d2t"] = self.vocabulary - torch.arange(len(self.vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(self.config.vocab_size), self.vocabulary)
        kept = "vocab_size hidden_size intermediate_size num_attention_heads head_dim rms_norm_eps rope_parameters"
        layer = {name: getattr(self.config, name) for name in [*kept.split(), "max_position_embeddings"]}
        layer |= {"model_type": "llama", "hidden_act": "silu", "num_hidden_layers": 1}
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": {"name_or_path": model, "architectures": self.config.architectures},
            },
            "transformer_layer_config": layer | {"num_key_value_heads": self.config.num_attention_heads},
            "draft_vocab_size": len(self.vocabulary),
            "eagle_aux_hidden_state_layer_ids": layer_ids,
            "norm_before_residual": False,
            "fc_norm": True,
            "norm_output": True,
            "dtype": "bfloat16",
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def collect(teacher: Teacher, texts: list[str]) -> list[Example]:
    examples: list[Example] = []
    for first in range(0, len(texts), PROMPTS_A_BATCH):
        examples += teacher.examples(
            texts[first : first + PROMPTS_A_BATCH], do_sample=True, temperature=0.7, seed=first
        )
        print(f"{len(examples)} answers, {sum(int(each.answered.sum()) for each in examples)} tokens", flush=True)
    return examples


def most_frequent(examples: list[Example], size: int, vocab_size: int) -> torch.Tensor:
    """Ties go to the lower id, which a BPE tokenizer gives to the commoner token."""
    counts = torch.cat([each.ids[each.answered] for each in examples]).bincount(minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def train(heads: Heads, examples: list[Example], held_out: list[Example], epochs: int, rng: random.Random) -> None:
    """A chain's second draft doubles a step's cost, so it joins for the last half."""
    optimizers = [
        torch.optim.Muon(heads.matrices.values(), weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(heads.norms.values(), weight_decay=0),
    ]
    ordered = sorted(examples, key=lambda example: len(example.ids))
    batches = [ordered[first : first + SEQUENCES_A_STEP] for first in range(0, len(ordered), SEQUENCES_A_STEP)]
    for epoch in range(epochs):
        for step, batch in enumerate(rng.sample(batches, len(batches)), start=epoch * len(batches)):
            done = step / (epochs * len(batches))
            heads.loss(batch_of(batch), depth=1 if done < 0.5 else 2).backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 10, 1, 1.5 * (1 - done))
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            shares = ", ".join(f"{share:.1%}" for share in heads.acceptance(held_out, 3))
        print(f"epoch {epoch + 1}: held-out greedy chains are right up to drafts 1, 2, 3: {shares}", flush=True)


def keep_freed_memory() -> None:
    """glibc would hand each large tensor back to the system, and the next one would fault its pages in again."""
    trim_threshold, mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the heads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama with a chat template")
    parser.add_argument("--answers", type=int, default=896, help="to train on, at most one for each template and topic")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--draft-vocab", type=int, default=8192, help="how many of the commonest tokens can be drafted")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    torch.manual_seed(0)
    keep_freed_memory()

    teacher = Teacher(flags.model)
    held_out = list(teacher.examples(prompts(HELD_OUT_TOPICS, rng)[:24], do_sample=False))
    examples = collect(teacher, prompts(TOPICS, rng)[: flags.answers])
    heads = Heads(teacher, most_frequent(examples, flags.draft_vocab, teacher.model.config.vocab_size))
    train(heads, examples, held_out, flags.epochs, rng)
    heads.save(flags.out, flags.model, teacher.layer_ids)


if __name__ == "__main__":
    main()
