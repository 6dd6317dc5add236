"""The one tokenizer."""
