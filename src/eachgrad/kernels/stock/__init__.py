"""Every job in stock PyTorch, for any device and dtype: the twins of the tuned kernels."""
