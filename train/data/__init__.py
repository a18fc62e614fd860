"""From prompts to training batches: replies, features, the corpus, and the feed."""
