"""The chat graph's nodes. They take the steps of a turn from `Guard`, as the middleware does."""
