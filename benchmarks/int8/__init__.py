"""Speed and accuracy in int8, beside the peers with their own quantizers."""
