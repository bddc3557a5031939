"""What the CPU kernels of the encoder and of search share."""
