"""What tells a user about a program: `explain`, `autotune`, and their timing and checks."""
