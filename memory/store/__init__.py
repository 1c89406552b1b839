"""Where rules are kept: Chroma in a folder or on a server, evidence in SQL, and packs."""
