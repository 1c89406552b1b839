"""What a rule sees and says: facts, conditions, powers and refusals."""
