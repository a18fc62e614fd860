# Gated: accept its licence on the hub, and run `hf auth login`.
model: meta-llama/Llama-3.3-70B-Instruct
