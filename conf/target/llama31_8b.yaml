# Gated: accept its licence on the hub, and run `hf auth login`.
model: meta-llama/Llama-3.1-8B-Instruct
