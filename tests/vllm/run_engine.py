"""Runs a real vLLM in this process, and saves what the test compares.

run_engine.py MODEL OPTIONS_JSON TOKENS_JSON OUTPUT
"""

import json
import sys

import torch
import vllm


def main(model, options, tokens, output):
    engine = vllm.LLM(
        model,
        enforce_eager=True,
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=16,
        max_logprobs=-1,
        skip_tokenizer_init=True,
        **json.loads(options),
    )
    prompt = {"prompt_token_ids": json.loads(tokens)}
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (result,) = engine.generate([prompt], sampling)
    rows = [[row[token].logprob for token in sorted(row)] for row in result.prompt_logprobs[1:]]
    torch.save(torch.tensor(rows), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
