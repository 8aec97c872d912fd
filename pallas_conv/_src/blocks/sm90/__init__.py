"""The building blocks that need Hopper: TMA, `wgmma` and warp specialisation."""
