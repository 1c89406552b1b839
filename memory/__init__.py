"""Rules: what they say, where they are kept, and how they are recalled, learned and mined."""
