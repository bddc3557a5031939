"""Full training and distillation."""
