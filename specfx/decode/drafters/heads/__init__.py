"""The small networks that draft from a target's hidden states, made of transformers' layers."""
