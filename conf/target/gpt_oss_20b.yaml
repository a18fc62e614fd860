model: openai/gpt-oss-20b
