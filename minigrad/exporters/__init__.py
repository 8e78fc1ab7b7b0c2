"""`mg.export`: a traced function as a file that runs without Python."""
