model: HuggingFaceTB/SmolVLM-256M-Instruct
