"""Runs the blocks on whole arrays, so that each can be called and timed alone."""
