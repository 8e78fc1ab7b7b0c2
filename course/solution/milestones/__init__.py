"""A program for each lab, which runs on your own engine. Run one with, say, `python -m milestones.lab03`."""
