"""What a sweep found, as values and in words."""
