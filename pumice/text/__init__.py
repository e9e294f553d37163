"""Text in and out of a model: tokenizer, chat templates, stop strings, reply parsing and grammars. No GPU."""
