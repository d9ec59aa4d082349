"""The picture of each plant."""
