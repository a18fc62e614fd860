"""Names what vLLM, SGLang, llama.cpp, TGI and other servers add to OpenAI's API."""

from distill.data.vendors.base import UNSET, Vendor, Words


class CompatibleServers(Vendor):
    rank = 110
    words = Words(
        sampling={"repetition_penalty": ("repeat_penalty",)},
        settings=("sampling_params", "parameters"),
        constraints={
            "response_format": ("json_schema", "guided_json"),
            "structured_outputs": ("guided_decoding", "structural_tag"),
            "grammar": ("guided_grammar", "ebnf"),
            "regex": ("guided_regex",),
            "guided_choice": (),
            "stop": ("stop_strings", "stop_token_ids", "stop_regex"),
            "allowed_token_ids": (),
            "bad_words": (),
            "logits_processors": ("custom_logit_processor",),
            "max_tokens": ("max_new_tokens", "n_predict", "num_predict"),
            "min_tokens": ("min_new_tokens",),
            "ignore_eos": (),
            "use_beam_search": (),
            "typical_p": (),
            "top_n_sigma": (),
            "mirostat": (),
            "dry_multiplier": (),
            "xtc_probability": (),
            "dynatemp_range": (),
            "no_repeat_ngram_size": (),
            "thinking_budget": ("thinking_token_budget", "reasoning_budget_tokens", "reasoning.max_tokens"),
            "truncate_prompt_tokens": (),
            "chat_template": (),
            "lora_path": ("lora",),
            "suffix": ("input_suffix",),
        },
        neutral={"typical_p": ("1", "1.0"), "top_n_sigma": (*UNSET, "-1", "-1.0")},
        everyday=("regex", "grammar", "lora"),
        roles={"tool": ("ipython", "tool_response")},
        reasoning_blocks=("reasoning_details",),  # OpenRouter's.
        prefill_flags=("prefix", "partial"),  # Those of Mistral, DeepSeek and Moonshot.
        ending_holders=("metadata", "meta_info"),
        unfinished=("model_length", "abort", "error"),
    )
