"""The drafters: a small model, n-gram lookup, and heads that read the target's states."""
