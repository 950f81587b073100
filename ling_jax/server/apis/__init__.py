"""The HTTP APIs. Each translates its body to a `ReplyRequest`, and writes the replies its way."""
