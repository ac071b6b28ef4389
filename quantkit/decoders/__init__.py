"""Language models with a KV cache. Built on the rest of quantkit, and unknown to it."""
