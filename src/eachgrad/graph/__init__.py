"""The autograd graph behind the losses, and which sample owns each slice of its gradients."""
