"""Takes a request to a verified, tuned and packaged operator."""
