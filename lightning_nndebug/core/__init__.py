"""What every loop and every subject shares: events, facts, rules, and the monitor between them."""
