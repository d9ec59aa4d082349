"""The learned barrier: its network, its compiled form, its file and the shipped weights."""
