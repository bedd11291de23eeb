"""A linear layer with a quantized weight."""
