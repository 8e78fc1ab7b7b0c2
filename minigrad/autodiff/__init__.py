"""The backward sweep and what it gives, and the ops that are more than one forward: composites and users' own."""
