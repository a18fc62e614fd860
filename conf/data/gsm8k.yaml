# @package _global_
# GSM8K (OpenAI, MIT licence). For local copies, set data.path and eval.path to its JSONL files.
data:
  path: openai/gsm8k
  name: main
eval:
  path: openai/gsm8k
  name: main
