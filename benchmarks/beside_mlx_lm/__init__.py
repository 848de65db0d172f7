"""Generation on the mlx device beside mlx-lm."""
