"""The one tokenizer, and reading and writing people's files."""
