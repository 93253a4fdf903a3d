"""What to send: tokenizers, exact lengths, users' files and hubs."""
