"""The ops, by what they do. Each primitive's forward, derivative and C expression stand together."""
