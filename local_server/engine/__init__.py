"""The real model: loading, batching and sampling. Only this folder imports torch."""
