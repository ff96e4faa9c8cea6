"""What passes and lowerings share: the ops, graph helpers, reports and errors."""
