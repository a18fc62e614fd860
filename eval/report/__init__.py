"""Writes a result as report.json, report.html and samples.jsonl, and shows it in the terminal and on a model card."""
