"""The HTTP routes, in OpenAI's shapes with vLLM's extensions."""
