"""An OpenAI-compatible HTTP server over the engine. It needs the `serve` extra."""
