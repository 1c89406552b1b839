"""From judged episodes to the gate's decisions."""
