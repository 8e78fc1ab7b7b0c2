"""The ops, by family. Each primitive's forward, derivative and C expression stand together."""
