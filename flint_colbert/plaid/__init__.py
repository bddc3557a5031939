"""Stock PLAID's index files and residual codec."""
