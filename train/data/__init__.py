"""Turns prompts into training batches: gets replies and features, builds the corpus, and feeds it to the steps."""
