"""What the families of heads share in reading a checkpoint: its config and its tensors."""
