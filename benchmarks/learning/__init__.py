"""What small real models learn."""
