"""The chat graph's nodes. Guard, records and learning are the `Supervisor`'s, as in middleware."""
