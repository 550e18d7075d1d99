"""How soon each tuned optimizer reaches the score of tuned AdamW."""
