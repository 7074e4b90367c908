"""What a guard keeps of a step, to take it back."""
