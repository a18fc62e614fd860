"""Divides the conversations that were read into training, selection and test prompts."""
