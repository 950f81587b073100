"""Turns messages into tokens, and a reply's tokens into text, reasoning and tool calls."""
