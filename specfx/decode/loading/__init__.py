"""Read models and tokenizers from checkpoints, whole or one rank's slices."""
