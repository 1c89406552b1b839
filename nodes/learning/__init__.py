"""The nodes of the learning graph."""
