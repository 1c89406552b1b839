"""Rules from evidence alone, with no model."""
