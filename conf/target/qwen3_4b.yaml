model: Qwen/Qwen3-4B
