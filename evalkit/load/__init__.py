"""When to send, when to stop, and the workers that send and receive."""
