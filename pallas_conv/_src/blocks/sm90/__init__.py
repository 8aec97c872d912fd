"""Holds the building blocks that need Hopper: TMA, `wgmma` and warp specialisation."""
