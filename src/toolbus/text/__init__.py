"""The one tokenizer."""

from toolbus.text.tokenizer import is_ideographic, keywords, tokens

__all__ = ["is_ideographic", "keywords", "tokens"]
