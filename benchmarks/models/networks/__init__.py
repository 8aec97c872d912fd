"""The networks, written as they would be without pallas_conv: nothing here knows of it.

The Flax ones compute in bfloat16 and keep float32 parameters, but for those in `in_float32.py`.
"""
