"""The graphs' nodes. Each is a short function from the state to an update."""
