"""The NumPy side of the shortcuts in `nn.functional`: few passes and few temporaries, for plain mode's speed.

Nothing here defines anything. Each pair is tested against its definition, and returns None for a case that it
would get wrong, such as a NaN where `chain` gives zero.
"""
