"""The networks, written as they would be without pallas_conv: nothing here knows of it.

The Flax ones compute in bfloat16 and keep float32 parameters, unless they say otherwise.
"""
