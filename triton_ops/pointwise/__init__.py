"""The generic kernel of all pointwise operators, with broadcasting and its gradients."""
