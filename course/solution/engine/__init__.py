"""Your own minigrad, on NumPy alone. The texts in labs/ say which file to open next."""
