"""Images on the host: reading them, cutting them into patches, and their places in a prompt."""
