"""The public convolutions: their arguments, their fused epilogues and their eager calls."""
