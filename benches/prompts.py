"""How a mixture of experts and a draft model treat made-up prompts, against real ones.

Usage: python benches/prompts.py REAL.jsonl, where each row has a `prompt`. It needs torch and transformers.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, ANSWER_TOKENS = 24, 128, 24
BATCH = 4


def prompts(model: str) -> dict[str, Any]:
    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    rows = [json.loads(line)["prompt"] for line in Path(sys.argv[1]).read_text().splitlines()]
    prose = (Path(__file__).parent.parent / "src/workload/prose.txt").read_text().split()

    def stretches(text: str) -> list[list[int]]:
        ids = tokenizer(text)["input_ids"]
        starts = [rng.randrange(len(ids) - PROMPT_TOKENS) for _ in range(PROMPTS)]
        return [ids[start : start + PROMPT_TOKENS] for start in starts]

    ids = [rng.sample(range(100, tokenizer.vocab_size), PROMPT_TOKENS) for _ in range(PROMPTS)]
    kinds = {
        "Real text": stretches(" ".join(rows[0::2])),
        "Other real text": stretches(" ".join(rows[1::2])),
        "`text`": stretches(" ".join(prose)),
        "`token-ids`": ids,
    }
    return {kind: torch.tensor(batch) for kind, batch in kinds.items()}


def answered(model: Any, batch: Any) -> Any:
    torch.manual_seed(0)
    lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    return model.generate(batch, attention_mask=torch.ones_like(batch), do_sample=True, temperature=0.7, **lengths)


def routing() -> None:
    model = AutoModelForCausalLM.from_pretrained(EXPERTS, dtype=torch.float32)
    config, inputs, real = model.config, [], None
    routers = [module for name, module in model.named_modules() if name.endswith("router")]
    for router in routers:
        router.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    print("| Prompts | Prefill routed otherwise than real text | Experts read by a decode step of 4 |\n|---|---|---|")
    for kind, batch in prompts(EXPERTS).items():
        whole = answered(model, batch)
        inputs.clear()
        model.model(whole)
        logits = torch.stack(
            [hidden @ next(router.parameters()).T for router, hidden in zip(routers, inputs, strict=True)]
        )
        chosen = logits.topk(config.num_experts_per_tok).indices
        used = torch.zeros_like(logits).scatter(-1, chosen, 1.0).view(len(routers), *whole.shape, -1)
        load = used[:, :, :PROMPT_TOKENS].mean(dim=(1, 2)) / config.num_experts_per_tok
        real = load if real is None else real
        read = used[:, :, PROMPT_TOKENS:].unflatten(1, (-1, BATCH)).amax(dim=2).sum(dim=-1).mean()
        print(f"| {kind} | {(load - real).abs().sum(dim=-1).mean() / 2:.1%} | {read:.1f} |", flush=True)


def drafting() -> None:
    target, draft = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (TARGET, DRAFT))
    print("\n| Prompts | Drafts accepted |\n|---|---|")
    for kind, batch in prompts(TARGET).items():
        whole = answered(target, batch)
        own, drafted = ((it(whole).logits[:, PROMPT_TOKENS - 1 : -1] / 0.7).softmax(-1) for it in (target, draft))
        print(f"| {kind} | {torch.minimum(own, drafted).sum(dim=-1).mean():.0%} |", flush=True)


with torch.no_grad():
    routing()
    drafting()
