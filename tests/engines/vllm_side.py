"""Runs in vLLM's own environment: prints each prompt's output, steps and accepted tokens, in one process."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, dtype, speculation, prompts, length = json.loads(sys.argv[1])
    sizes = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 256, "enable_prefix_caching": False}
    llm = LLM(model, dtype=dtype, enforce_eager=True, disable_log_stats=False, speculative_config=speculation, **sizes)
    rows = []
    before = [0, 0]
    for prompt in prompts:
        (reply,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=length))
        totals = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        now = [totals[f"vllm:spec_decode_num_{name}"] for name in ("drafts", "accepted_tokens")]
        rows.append([list(reply.outputs[0].token_ids), now[0] - before[0], now[1] - before[1]])
        before = now
    print("COUNTS", json.dumps(rows))
