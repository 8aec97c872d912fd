"""Max and average pooling: the sliding window, with another operation than a product.

Threads are spread over images, columns and channels, and each holds a run of rows.
"""
