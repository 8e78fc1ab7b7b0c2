"""The target for `mg.export`: C that needs no threads, no heap and no extension of the language."""
