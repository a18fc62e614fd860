# Open-PerfectBlend (Maxime Labonne): about 1.4M conversations. The target writes their replies afresh.
path: mlabonne/open-perfectblend
max_prompt_tokens: 2048
