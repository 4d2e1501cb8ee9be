"""Lets servetune lower the batching limits of a running vLLM.

At each reset of the prefix cache an engine reads request.json beside this file, and writes what is then in force to
answer-RANK.json. vLLM's scheduler is no public interface, so whatever is not as expected is an error, never a guess.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


def largest_item(vllm_config: Any) -> int:
    """The tokens of the largest image or sound, where the scheduler cannot split one over steps."""
    if not getattr(vllm_config.scheduler_config, "disable_chunked_mm_input", False):
        return 0
    if not vllm_config.model_config.is_multimodal_model:
        return 0
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget

    return int(max(MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY).mm_max_toks_per_item.values(), default=0))


class Limits:
    """The three limits of one scheduler."""

    def __init__(self, scheduler: Any, vllm_config: Any) -> None:
        self.scheduler, self.config = scheduler, scheduler.scheduler_config
        # Releases without a separate bound on admission use the size of the batch for it.
        self.cap = "max_num_active_reqs" if hasattr(scheduler, "max_num_active_reqs") else "max_num_running_reqs"
        self.answer_file = FOLDER / f"answer-{getattr(vllm_config.parallel_config, 'data_parallel_index', 0)}.json"
        self.launch, self.largest_item = self.in_force(), largest_item(vllm_config)
        if (self.launch["seqs"], self.launch["tokens"]) != (
            self.config.max_num_seqs,
            self.config.max_num_batched_tokens,
        ):
            raise ValueError("the scheduler does not take its limits from the flags")

    def in_force(self) -> dict[str, int]:
        return {
            "seqs": getattr(self.scheduler, self.cap),
            "tokens": self.scheduler.max_num_scheduled_tokens,
            "long_prefill": self.config.long_prefill_token_threshold,
        }

    def apply(self, asked: dict[str, int | None]) -> None:
        limits = {**self.launch, **{name: value for name, value in asked.items() if value is not None}}
        # As at a start, a cap that is not given is at most the token budget.
        limits["seqs"] = min(limits["seqs"], limits["tokens"])
        if limits == self.in_force():
            return
        if not all(0 < limits[name] <= self.launch[name] for name in ("seqs", "tokens")):
            raise ValueError("a limit is beyond what the server was started with")
        # vLLM checks this only at a start, in these words. Such an item would never be scheduled.
        if limits["tokens"] < self.largest_item:
            raise ValueError(f"Chunked MM input disabled but max_tokens_per_mm_item ({self.largest_item}) is larger")
        if self.scheduler.get_num_unfinished_requests():
            raise ValueError("requests are still running")
        setattr(self.scheduler, self.cap, limits["seqs"])
        self.scheduler.max_num_scheduled_tokens = self.config.max_num_batched_tokens = limits["tokens"]
        self.config.long_prefill_token_threshold = limits["long_prefill"]

    def answer(self) -> None:
        serial, error = 0, None
        try:
            request = json.loads((FOLDER / "request.json").read_text())
            serial = request["serial"]
            self.apply(request["limits"])
        except (OSError, ValueError) as problem:
            error = str(problem)
        # The reset returns only after this, and servetune reads only after that.
        self.answer_file.write_text(json.dumps({"serial": serial, "limits": self.in_force(), "error": error}))


def scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """Called as vLLM would call a class. Which class is due depends on the config."""
    config = vllm_config.scheduler_config
    try:
        config.scheduler_cls = None
        usual = config.get_scheduler_cls()

        def reset_prefix_cache(self: Any, *positional: Any, **named: Any) -> Any:
            limits.answer()
            return usual.reset_prefix_cache(self, *positional, **named)

        adjustable = type(usual.__name__, (usual,), {"reset_prefix_cache": reset_prefix_cache})
        instance = adjustable(vllm_config=vllm_config, **arguments)
        limits = Limits(instance, vllm_config)
    except (AttributeError, ImportError, TypeError, ValueError) as problem:
        raise RuntimeError(f"{__name__} does not fit this vLLM: {problem}") from problem
    print(f"servetune can change the limits of this {usual.__name__}", flush=True)
    return instance
