"""One module for each algorithm, and what they share."""
