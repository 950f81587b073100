"""The syntaxes in which models write tool calls, each with its parser and its grammar."""
