"""The manual's figures: measured on one card into one file, and written into its pages."""
