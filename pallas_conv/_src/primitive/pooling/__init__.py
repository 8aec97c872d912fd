"""A primitive that means what lax's pooling means, and is lowered to a kernel where that pays."""
