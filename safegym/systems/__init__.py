"""Plants: their definition, their constraints, and the code generated from them."""
